obj_deps = dependency('libcurl', version: '>=7.66', required: false)
has_obj = obj_deps.found()

# aws-c-auth has no pkg-config file. The plugin needs only the profile reader.
aws_prefix = get_option('aws_path')
aws_is_chosen = aws_prefix not in ['', 'none']
aws_search = {'required': aws_is_chosen}
aws_args = []
aws_rpath = ''
if aws_is_chosen
  if not fs.is_absolute(aws_prefix) or not fs.is_file(aws_prefix / 'include/aws/auth/credentials.h')
    error('aws_path must be "none", or an absolute path with include/aws/auth/credentials.h under it:',
          aws_prefix)
  endif
  aws_rpath = aws_prefix / (fs.exists(aws_prefix / 'lib64/libaws-c-auth.so') ? 'lib64' : 'lib')
  aws_search += {'dirs': aws_rpath}
  aws_args = ['-isystem', aws_prefix / 'include']
endif
has_aws = has_obj and aws_prefix != 'none' and cc.has_member(
  'struct aws_credentials_provider_imds_options', 'imds_endpoint',
  prefix: '#include <aws/auth/credentials.h>', args: aws_args, required: aws_is_chosen,
)
aws_libraries = []
foreach name : has_aws ? ['common', 'sdkutils', 'io', 'http', 'auth'] : []
  aws_libraries += cc.find_library('aws-c-' + name, static: false, kwargs: aws_search)
  has_aws = has_aws and aws_libraries[-1].found()
endforeach
aws_auth = dependency('', required: false)
aws_profiles = aws_auth
if has_aws
  aws_auth = declare_dependency(compile_args: aws_args, dependencies: aws_libraries)
  aws_profiles = declare_dependency(compile_args: aws_args,
                                    dependencies: [aws_libraries[0], aws_libraries[1]])
endif

obj_sources = files('account.c', 'checksum.c', 'crc.c', 'credentials.c', 'endpoint.c', 'fetch.c',
                    'http.c', 'key.c', 'late_puts.c', 'objects.c', 'plugin.c', 'profile.c',
                    'response.c', 'settings.c', 'sign.c', 'source.c', 'upload.c',
                    '../../base/text.c', '../../base/codec.c', '../../sys/crypto.c',
                    '../../sys/identity.c')
obj_sources += files(has_aws ? 'ini_aws.c' : 'ini_plain.c')
fetcher_sources = files('fetcher/answer.c', 'fetcher/main.c', 'fetcher/network.c')
