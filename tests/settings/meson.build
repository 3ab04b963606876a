test('settings', executable('test_settings', 'test_settings.c', kwargs: test_program))
