obj_deps = dependency('libcurl', version: '>=7.66', required: false)
has_obj = obj_deps.found()
obj_sources = files('account.c', 'credentials.c', 'http.c', 'key.c', 'objects.c',
                    'plugin.c', 'profile.c', 'response.c', 'settings.c', 'sign.c', 'upload.c',
                    '../../base/text.c', '../../base/codec.c', '../../sys/crypto.c',
                    '../../sys/identity.c')
