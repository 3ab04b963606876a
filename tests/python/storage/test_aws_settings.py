"""Which server and which identity AWS's files and variables lead to. botocore is the witness."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import botocore.config
import botocore.loaders
import botocore.session
import pytest
from storing import in_new_process, isolated, storage_agent
from unreliable import Unreliable

import kvferry
from kvferry import BackendError, Error

KEYS = "aws_access_key_id = {0}\naws_secret_access_key = secret\n"
IN_FILE = "[default]\n" + KEYS.format("FILE")
USUAL = "[default]\nendpoint_url = {a}\n" + KEYS.format("CONFIG")
SERVICES = "services = ours\n[services ours]\nsts =\n  endpoint_url = {a}\n"
S3_AT_B = "s3 =\n  endpoint_url = {b}\n"
ROLE = "role_arn = arn:aws:iam::1:role/cache\nsource_profile = default\n"
LOADER = botocore.loaders.Loader()  # keeps its models, which are slow to read
IN_VARIABLES = {"AWS_ACCESS_KEY_ID": "VARIABLE", "AWS_SECRET_ACCESS_KEY": "secret"}


@pytest.fixture
def servers():
    with Unreliable(None) as a, Unreliable(None) as b:
        for server in a, b:
            server.misbehave(lambda exchange: exchange.answer(200, (), b""))
        yield {"a": a, "b": b}


@pytest.fixture
def configure(servers, tmp_path):
    """Sets variables. Those that name a file get its text instead."""

    def configure(config, **variables):
        urls = {name: f"http://localhost:{each.server_port}" for name, each in servers.items()}
        variables = {"AWS_CONFIG_FILE": config, "AWS_EC2_METADATA_DISABLED": "true"} | variables
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        for name, value in variables.items():
            text = value.format(**urls)
            if name.endswith("_FILE"):
                (folder / name).write_text(text)
            os.environ[name] = str(folder / name) if name.endswith("_FILE") else text

    with mock.patch.dict(os.environ):
        yield configure


@pytest.fixture(scope="session")
def without_aws_auth(tmp_path_factory):
    """The folder of a plugin that is built as it is where aws-c-auth is missing."""
    folder = tmp_path_factory.mktemp("plugin")
    root = Path(__file__).resolve().parents[3]
    sources = [path for path in root.glob("src/backends/obj/*.c") if path.name != "ini_aws.c"]
    sources += ["src/base/text.c", "src/base/codec.c", "src/sys/crypto.c", "src/sys/identity.c"]
    library = Path(kvferry.__file__).with_name("libkvferry.so.0")
    flags = ["-shared", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", "-Iinclude", "-Isrc"]
    output = folder / "libkvferry_plugin_obj.so"
    subprocess.run(["cc", *flags, "-o", output, *sources, library, "-lcurl"], cwd=root, check=True)
    return folder


def requests_to(server):
    return [
        (
            f"http://{headers['Host']}{line.split()[1]}",
            re.search("Credential=(.*?)/", headers["Authorization"])[1],
            headers["x-amz-security-token"],
        )
        for line, headers in zip(server.requests, server.headers, strict=True)
    ]


def first_request(servers, **options):
    with storage_agent("OBJ", **options) as agent:
        agent.query("OBJ", "key")
    (server,) = (each for each in servers.values() if each.requests)
    return requests_to(server)[0]


def botocore_session():
    session = botocore.session.Session()
    session.register_component("data_loader", LOADER)
    return session


def botocores_request():
    """It is signed, but not sent."""
    session = botocore_session()
    client = session.create_client("s3", "us-east-1")
    url = client.generate_presigned_url("head_object", {"Bucket": "cache", "Key": "key"})
    credentials = session.get_credentials()
    return url.partition("?")[0], credentials.access_key, credentials.token


AS_BOTOCORE = [
    (USUAL + SERVICES + S3_AT_B, {}),
    (USUAL + SERVICES + "[services others]\n" + S3_AT_B + "[ours]\n" + S3_AT_B, {}),
    (USUAL + SERVICES + S3_AT_B, {"AWS_ENDPOINT_URL": "{a}"}),
    (USUAL + "s3 =\n  addressing_style = virtual\n", {}),
    (USUAL + "aws_security_token = old\n", {}),
    (USUAL, IN_VARIABLES | {"AWS_SECURITY_TOKEN": "old"}),
    (USUAL + ROLE, IN_VARIABLES),
    (USUAL + "credential_process = false\n", {"AWS_SHARED_CREDENTIALS_FILE": IN_FILE}),
    (USUAL + "use_fips_endpoint = true\n", {"AWS_USE_FIPS_ENDPOINT": "false"}),
    (USUAL + "[profile other]\n" + ROLE, {}),
    (
        USUAL + '[profile "a b"]\nendpoint_url = {b}\n' + KEYS.format("B"),
        {"AWS_PROFILE": "a b"},
    ),
    ("[DEFAULT]\nendpoint_url = {b}\naws_session_token = inherited\n" + USUAL, {}),
    (USUAL.replace("{a}", "{a}/gateway/"), {}),
    (USUAL + "max_attempts = 30\n", {}),
    (USUAL.replace("aws_access_key_id", "AWS_ACCESS_KEY_ID"), {}),
]


@pytest.mark.parametrize(("config", "variables"), AS_BOTOCORE)
def test_the_server_and_the_identity_are_botocores(servers, configure, config, variables):
    configure(config, **variables)
    assert first_request(servers, bucket="cache") == botocores_request()


def query_in_each(environments):
    for environment in json.loads(environments):
        with mock.patch.dict(os.environ, environment, clear=True):
            try:
                with storage_agent("OBJ", bucket="cache") as agent:
                    agent.query("OBJ", "key")
            except BackendError as error:
                print(error)


def test_a_build_without_aws_c_auth_reads_the_same_keys(servers, configure, without_aws_auth):
    environments, expected = [], []
    for config, variables in AS_BOTOCORE:
        with mock.patch.dict(os.environ):
            configure(config, **variables)
            environments.append(os.environ | {"KVFERRY_PLUGIN_DIR": str(without_aws_auth)})
            expected.append(botocores_request())
    with mock.patch.dict(os.environ, KVFERRY_PLUGIN_DIR=str(without_aws_auth)):
        assert not in_new_process(query_in_each, json.dumps(environments))
    for server in servers.values():
        assert requests_to(server) == [
            row for row in expected if f":{server.server_port}/" in row[0]
        ]


def test_a_build_without_aws_c_auth_refuses_the_rest_by_name(servers, configure, without_aws_auth):
    bare = "[default]\nendpoint_url = {a}\n"
    sources = {
        "role_arn": (USUAL + ROLE, {}),
        "credential_process": (USUAL + "credential_process = false\n", {}),
        "Ec2InstanceMetadata": (
            bare + "credential_source = Ec2InstanceMetadata\n",
            {"AWS_EC2_METADATA_DISABLED": "false", "AWS_EC2_METADATA_SERVICE_ENDPOINT": "{b}"},
        ),
        "AWS_WEB_IDENTITY_TOKEN_FILE": (
            USUAL,
            {"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": "role"},
        ),
        "FULL_URI": (bare, {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "{b}"}),
    }
    environments = []
    with mock.patch.dict(os.environ, KVFERRY_PLUGIN_DIR=str(without_aws_auth)):
        for config, variables in sources.values():
            with mock.patch.dict(os.environ):
                configure(config, **variables)
                environments.append(dict(os.environ))
        said = in_new_process(query_in_each, json.dumps(environments), prefix=isolated())
    for name, line in zip(sources, said.splitlines(), strict=True):
        assert re.search(f"{name}.* needs aws-c-auth.*-Daws_path", line)


def start_in_each(settings):
    for bucket, variables in json.loads(settings):
        with mock.patch.dict(os.environ, variables):
            storage_agent("OBJ", bucket=bucket).close()


def test_the_default_endpoints_are_botocores(monkeypatch):
    """Both only write the URLs down."""
    regions = ["us-east-2", "cn-north-1", "us-gov-west-1", "eusc-de-east-1", "us-isob-east-1"]
    fips, dualstack = {"AWS_USE_FIPS_ENDPOINT": "true"}, {"AWS_USE_DUALSTACK_ENDPOINT": "true"}
    ignored = {
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true",
        "AWS_ENDPOINT_URL": "http://127.0.0.1",
    }
    rows = [("cache", region, {}) for region in regions] + [("with.dots", "eu-west-1", {})]
    rows += [("cache", "us-east-2", more) for more in (fips, dualstack, fips | dualstack, ignored)]
    rows += [("cache", "us-gov-west-1", fips), ("cache", "cn-north-1", dualstack)]
    role = {"AWS_WEB_IDENTITY_TOKEN_FILE": "unread", "AWS_ROLE_ARN": "role"}
    settings = [
        (bucket, role | more | {"AWS_DEFAULT_REGION": region}) for bucket, region, more in rows
    ]
    session, expected = botocore_session(), []
    for bucket, variables in settings:
        # Without it, a presigned URL names no region. A client writes into it.
        config = botocore.config.Config(s3={"addressing_style": "virtual"})
        with mock.patch.dict(os.environ, variables):
            s3, sts = (
                session.create_client(
                    name, aws_access_key_id="a", aws_secret_access_key="b", config=config
                )
                for name in ("s3", "sts")
            )
            expected += [
                sts.generate_presigned_url("get_caller_identity").partition("/?")[0],
                s3.generate_presigned_url("head_object", {"Bucket": bucket, "Key": "?"}).partition(
                    "%3F"
                )[0],
            ]
    monkeypatch.setenv("KVFERRY_LOG_LEVEL", "INFO")
    said = in_new_process(start_in_each, json.dumps(settings), prefix=isolated())
    assert re.findall(r"https://[^\s,]+", said) == expected


@pytest.mark.parametrize(
    ("more", "variables", "cause"),
    [
        ("role_arn = role\n", {}, "needs one of source_profile"),
        ("role_arn = role\nsource_profile = absent\n", {}, "has the profile 'absent'"),
        (ROLE + "mfa_serial = 1\n", {}, "mfa_serial"),
        (ROLE + "duration_seconds = 60\n", {}, "duration_seconds"),
        ("role_arn = role\ncredential_source = EcsContainer\n", {}, "= EcsContainer"),
        ("[profile a]\nrole_arn = role\nsource_profile = a\n", {"AWS_PROFILE": "a"}, "circle"),
        ("", {"AWS_PROFILE": "absent", "AWS_ENDPOINT_URL": "{a}"}, "has the profile 'absent'"),
        ("", IN_VARIABLES | {"AWS_PROFILE": "absent"}, "has the profile 'absent'"),
        ("web_identity_token_file = token\n", {}, "web_identity_token_file needs"),
        ("", {"AWS_WEB_IDENTITY_TOKEN_FILE": "token"}, "AWS_WEB_IDENTITY_TOKEN_FILE needs"),
        ("sso_session = work\nsso_account_id = 1\n", {}, "sso_account_id"),
        ("login_session = me\n", {}, "login_session"),
        ("[\n" * 1000, {}, "a heading lacks its ]"),
        ("services = missing\n", {}, r"no section \[services missing\]"),
        (SERVICES + "s3 =\nendpoint_url = {b}\n", {}, "must be indented"),
        (S3_AT_B, {}, r"only in a \[services\] section"),
        ("use_fips_endpoint = true\n", {}, "use_fips_endpoint"),
        ("", {"AWS_USE_DUALSTACK_ENDPOINT": "true"}, "AWS_USE_DUALSTACK_ENDPOINT"),
        ("s3 =\n  use_accelerate_endpoint = true\n", {}, "use_accelerate_endpoint"),
        ("s3 =\n  addressing_style = host\n", {}, "addressing_style"),
        ("", {"NIXL_CONFIG_FILE": "AWS_PROFILE = 'other'"}, "AWS_PROFILE can be set only"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(servers, configure, more, variables, cause):
    configure(USUAL + more, **variables)
    with pytest.raises(Error, match=cause):
        storage_agent("OBJ", bucket="cache")
    assert not any(each.connections for each in servers.values())


def test_options_win_over_the_profile(servers, configure):
    more = "ignore_configured_endpoint_urls = true\ns3 =\n  addressing_style = virtual\n"
    configure(USUAL + ROLE + more)
    url = f"http://localhost:{servers['b'].server_port}"
    options = {"bucket": "cache", "endpoint_override": url, "use_virtual_addressing": "false"}
    with pytest.raises(BackendError, match="session_token needs the option access_key"):
        storage_agent("OBJ", **options, session_token="token")
    request = first_request(servers, **options, access_key="OPTION", secret_key="secret")
    assert request == (f"{url}/cache/key", "OPTION", None)


def test_nixls_settings_file_names_the_bucket_and_the_endpoint(servers, configure):
    configure(USUAL, NIXL_CONFIG_FILE="AWS_DEFAULT_BUCKET = 'ours'\nAWS_ENDPOINT_OVERRIDE = '{b}'")
    assert first_request(servers)[0] == f"http://localhost:{servers['b'].server_port}/ours/key"
