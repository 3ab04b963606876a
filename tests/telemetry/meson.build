test('telemetry', executable('test_telemetry', 'test_telemetry.c', kwargs: test_program),
     timeout: 300)
