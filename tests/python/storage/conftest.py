import os
import subprocess
import uuid

import botocore.config
import botocore.session
import pytest
from seaweed import ACCESS_KEY, SECRET_KEY, Seaweed, without_aws_settings
from unreliable import Unreliable


@pytest.fixture(autouse=True)
def _no_aws_settings(monkeypatch):
    """Nothing that this machine knows of a real account may steer a test."""
    clean = without_aws_settings()
    for name in os.environ.keys() - clean.keys():
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, clean[name])


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -days 2"
    names = "-subj /CN=tests -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(f"{request} {names}".split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"


@pytest.fixture(scope="session")
def server(certificate):
    with Seaweed(certificate, certificate.with_name("key.pem")) as server:
        yield server


@pytest.fixture(scope="session")
def amazon_client(server):
    """Amazon's own client, as a second opinion on what the server holds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", without_aws_settings())
        return botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=server.endpoint,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=botocore.config.Config(proxies={}, defaults_mode="legacy"),
        )


@pytest.fixture
def front(server):
    with Unreliable(server.port) as front:
        yield front


@pytest.fixture
def key():
    return uuid.uuid4().hex
