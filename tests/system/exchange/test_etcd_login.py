"""A real etcd that wants a password, a client certificate, or both."""

import contextlib
import ssl
import subprocess
import sys
import time

import pytest
from store_servers import TIMEOUT_S, Etcd

import kvferry

PASSWORD = 'p"a\\ss\r\nwörd'


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    for name in ("NIXL_ETCD_NAMESPACE", "NIXL_TCPSTORE_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KVFERRY_TCP_INTERFACES", "lo")


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pem")

    def make(name, subject, *more):
        command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-subj", subject, *more]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key", "-out", name]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    signed = ["-CA", "ca", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    make("ca", "/CN=ca")
    make("stranger", "/CN=stranger")
    make("server", "/O=etcd", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    make("client", "/O=pods", *signed)
    make("named", "/CN=pods", *signed)
    return folder


@pytest.fixture
def etcd(monkeypatch):
    with contextlib.closing(Etcd()) as etcd:
        monkeypatch.setenv(etcd.setting, etcd.endpoint)
        yield etcd


@pytest.fixture
def give(monkeypatch):
    def give(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"KVFERRY_ETCD_{name.upper()}", str(value))

    return give


def require_password(etcd):
    for name in "root", "pods":
        etcd.call("auth/user/add", name=name, password=PASSWORD)
        etcd.call("auth/role/add", name=name)
        etcd.call("auth/user/grant", user=name, role=name)
    prefix = {"permType": "READWRITE", "key": "L25peGwv", "range_end": "L25peGww"}  # /nixl/
    etcd.call("auth/role/grant", name="pods", perm=prefix)
    etcd.call("auth/enable")


def agent(name):
    return kvferry.Agent(name, backends=["TCP"])


def is_known(reader, peer):
    try:
        reader.notify(peer, b"")
    except kvferry.NotFoundError:
        return False
    return True


def exchange(owner, reader):
    """Uses every kind of request, and the watch."""
    owner.publish()
    reader.fetch("owner", timeout=TIMEOUT_S)
    owner.withdraw()
    give_up = time.monotonic() + TIMEOUT_S
    while is_known(reader, "owner"):
        assert time.monotonic() < give_up
        time.sleep(0.01)


def refusal(timeout=TIMEOUT_S):
    with pytest.raises(kvferry.Error) as failure, agent("reader") as reader:
        reader.fetch("owner", timeout=timeout)
    return str(failure.value)


def test_a_password_logs_in_again_whenever_it_must(etcd, give, pem, monkeypatch, capfd):
    signing = f"jwt,priv-key={pem}/ca.key,sign-method=ES256,ttl=2s"
    etcd.launch("--bcrypt-cost=4", f"--auth-token={signing}")
    etcd.start()
    give(user="pods", password=PASSWORD)
    with agent("owner") as owner, agent("reader") as reader:
        exchange(owner, reader)  # etcd wants no login yet
        require_password(etcd)
        exchange(owner, reader)
        time.sleep(2.1)
        exchange(owner, reader)

    monkeypatch.setenv("NIXL_ETCD_NAMESPACE", "/elsewhere")
    assert "read and write the prefix" in refusal()
    give(password="not-the-word")
    assert "authentication failed" in refusal()
    give(user="", password="")
    assert "Check KVFERRY_ETCD_USER" in refusal()
    give(user="pods")
    assert "set both" in refusal()
    log = capfd.readouterr().err
    assert "wörd" not in log
    assert "not-the-word" not in log


def test_certificates_work_alone_and_with_a_password(etcd, give, pem, monkeypatch):
    etcd.tls = ssl.create_default_context(cafile=pem / "ca")
    etcd.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    etcd.tls.load_cert_chain(pem / "client", pem / "client.key")
    files = [f"--cert-file={pem}/server", f"--key-file={pem}/server.key"]
    trust = ["--client-cert-auth", f"--trusted-ca-file={pem}/ca"]
    etcd.launch(*files, *trust, "--bcrypt-cost=4", scheme="https")
    etcd.start()

    give(cacert=pem / "ca")
    assert f"cannot reach etcd at https://{etcd.endpoint}" in refusal(0)
    give(cacert=pem / "stranger", cert=pem / "client", key=pem / "client.key")
    assert "certificate problem" in refusal(0)
    give(cacert=pem / "ca")
    with agent("owner") as owner, agent("reader") as reader:
        exchange(owner, reader)

    require_password(etcd)
    give(user="pods", password=PASSWORD)
    with agent("owner") as owner, agent("reader") as reader:
        exchange(owner, reader)
    bench = [sys.executable, "-m", "kvferry", "bench", f"--etcd_endpoints={etcd.endpoint}"]
    bench += ["--backend=TCP", "--max_block_size=4096", "--total_buffer_size=1048576"]
    with subprocess.Popen(bench) as first:
        subprocess.run(bench, check=True, timeout=TIMEOUT_S)
    assert first.returncode == 0

    give(cert=pem / "named", key=pem / "named.key")
    assert "common name" in refusal()
    give(key=pem / "stranger.key")
    assert "cannot use KVFERRY_ETCD_CACERT, KVFERRY_ETCD_CERT or" in refusal()
    monkeypatch.setenv(etcd.setting, f"http://{etcd.endpoint}")
    assert "need https" in refusal()
    give(key=pem / "absent")
    assert "KVFERRY_ETCD_KEY names: No such file" in refusal()
