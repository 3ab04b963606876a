"""Which server and which identity AWS's files and variables lead to. botocore is the witness."""

import re

import botocore.session
import pytest
from storing import storage_agent
from unreliable import Unreliable

from kvferry import BackendError, Error

KEYS = "aws_access_key_id = {0}\naws_secret_access_key = secret\n"
IN_FILE = "[default]\n" + KEYS.format("FILE")
USUAL = "[default]\nendpoint_url = {a}\n" + KEYS.format("CONFIG")
SERVICES = "services = ours\n[services ours]\nsts =\n  endpoint_url = {a}\n"
S3_AT_B = "s3 =\n  endpoint_url = {b}\n"
ROLE = "role_arn = arn:aws:iam::1:role/cache\nsource_profile = default\n"
IN_VARIABLES = {"AWS_ACCESS_KEY_ID": "VARIABLE", "AWS_SECRET_ACCESS_KEY": "secret"}


@pytest.fixture
def servers():
    with Unreliable(None) as a, Unreliable(None) as b:
        for server in a, b:
            server.misbehave(lambda exchange: exchange.answer(200, (), b""))
        yield {"a": a, "b": b}


@pytest.fixture
def configure(servers, tmp_path, monkeypatch):
    """Sets variables. Those that name a file get its text instead."""

    def configure(config, **variables):
        urls = {name: f"http://localhost:{each.server_port}" for name, each in servers.items()}
        variables |= {"AWS_CONFIG_FILE": config, "AWS_EC2_METADATA_DISABLED": "true"}
        for name, value in variables.items():
            text = value.format(**urls)
            if name.endswith("_FILE"):
                (tmp_path / name).write_text(text)
            monkeypatch.setenv(name, str(tmp_path / name) if name.endswith("_FILE") else text)

    return configure


def first_request(servers, **options):
    with storage_agent("OBJ", **options) as agent:
        agent.query("OBJ", "key")
    (server,) = (each for each in servers.values() if each.requests)
    headers = server.headers[0]
    url = f"http://{headers['Host']}{server.requests[0].split()[1]}"
    access_key = re.search("Credential=(.*?)/", headers["Authorization"])[1]
    return url, access_key, headers["x-amz-security-token"]


def botocores_request():
    """It is signed, but not sent."""
    session = botocore.session.Session()
    client = session.create_client("s3", "us-east-1")
    url = client.generate_presigned_url("head_object", {"Bucket": "cache", "Key": "key"})
    credentials = session.get_credentials()
    return url.partition("?")[0], credentials.access_key, credentials.token


@pytest.mark.parametrize(
    ("config", "variables"),
    [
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
    ],
)
def test_the_server_and_the_identity_are_botocores(servers, configure, config, variables):
    configure(config, **variables)
    assert first_request(servers, bucket="cache") == botocores_request()


@pytest.mark.parametrize(
    ("more", "variables", "cause"),
    [
        (ROLE, {"AWS_SHARED_CREDENTIALS_FILE": IN_FILE}, "'default' has role_arn"),
        ("", {"AWS_SHARED_CREDENTIALS_FILE": IN_FILE + ROLE}, "role_arn"),
        ("web_identity_token_file = token\n", {}, "web_identity_token_file"),
        ("", {"AWS_WEB_IDENTITY_TOKEN_FILE": "token"}, "AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("sso_session = work\nsso_account_id = 1\n", {}, "sso_account_id"),
        ("credential_process = false\n", {}, "credential_process"),
        ("login_session = me\n", {}, "login_session"),
        ("services = missing\n", {}, r"no section \[services missing\]"),
        (SERVICES + "s3 =\nendpoint_url = {b}\n", {}, "must be indented"),
        (S3_AT_B, {}, r"only in a \[services\] section"),
        ("[profile default]\nendpoint_url = {b}\n", {}, "sets endpoint_url twice"),
        ("ignore_configured_endpoint_urls = true\n", {}, "ignore_configured_endpoint_urls"),
        ("", {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "True"}, "AWS_IGNORE_CONFIGURED"),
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
