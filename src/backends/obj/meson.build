obj_deps = [
  dependency('libcurl', version: '>=7.66', required: false),
  dependency('libsodium', required: false),
]
has_obj = obj_deps[0].found() and obj_deps[1].found()
obj_sources = files('account.c', 'answer.c', 'credentials.c', 'http.c', 'key.c', 'objects.c',
                    'plugin.c', 'profile.c', 'sign.c', 'upload.c', '../../base/text.c')
summary('OBJ backend', has_obj, bool_yn: true)
