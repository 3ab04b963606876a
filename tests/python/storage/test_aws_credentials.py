"""Credentials that are fetched and expire. Each test runs in a network namespace of its own."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import termios
import time
from pathlib import Path

import pytest
from aws_mocks import Aws
from storing import TIMEOUT_S, in_new_process, isolated, move, pages, storage_agent

from kvferry import BackendError

ROLE = "arn:aws:iam::111111111111:role/cache"
KEYS = "aws_access_key_id = BASE\naws_secret_access_key = secret-of-BASE\n"


def in_namespace(scenario):
    """Makes a test of a function, which runs in a process and a folder of its own."""

    def test(tmp_path, certificate, monkeypatch):
        monkeypatch.setenv("KVFERRY_LOG_LEVEL", "DEBUG")
        said = in_new_process(play, scenario.__name__, tmp_path, certificate, prefix=isolated())
        assert "secret-of" not in said
        assert "token-of" not in said

    test.scenario = scenario
    return test


def play(name, folder, certificate):
    os.chdir(folder)
    os.environ |= {"AWS_CONFIG_FILE": f"{folder}/config", "CERTIFICATE": certificate}
    globals()[name].scenario()


def connect(aws, config="", stall_timeout=None, **variables):
    """Every source is within reach, so that a fall to another would show."""
    Path("config").write_text(config)
    os.environ |= {
        "AWS_ENDPOINT_URL": aws.url,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": aws.url,
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{aws.url}/pod",
    } | variables
    return storage_agent("OBJ", stall_timeout, bucket="cache")


def web_identity(token="token-of-pod"):
    Path("token").write_text(token)
    return {"AWS_WEB_IDENTITY_TOKEN_FILE": os.path.abspath("token"), "AWS_ROLE_ARN": ROLE}


def signer(agent, aws):
    assert agent.query("OBJ", "key")[0]
    return aws.signers[-1]


def failure(agent):
    with pytest.raises(BackendError) as caught:
        agent.query("OBJ", "key")
    print(caught.value)
    return str(caught.value)


def until(condition):
    give_up = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def has_children():
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


@in_namespace
def test_each_source_is_renewed_in_time_with_its_latest_token():
    sources = [
        ("", web_identity(), "WebIdentityToken"),
        ("", {"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": os.path.abspath("token")}, "authorization"),
        (f"[default]\nrole_arn = {ROLE}\nsource_profile = default\n{KEYS}", {}, "signer"),
    ]
    running = []
    for config, variables, field in sources:
        aws = Aws()
        aws.lifetime_s = 4
        os.environ["AWS_CONFIG_FILE"] = os.path.abspath(field)
        Path(field).write_text(config)
        running.append((connect(aws, **variables), aws, field))
        for name in variables:
            del os.environ[name]  # an agent keeps the environment that it was made in
        assert not aws.requests
        assert signer(*running[-1][:2]) in aws.issued
        aws.lifetime_s = 3600
    Path("token").write_text("token-of-later")
    Path("signer").write_text(sources[2][0].replace("= BASE", "= ROTATED"))
    first = {aws: aws.signers[-1] for _, aws, _ in running}
    until(lambda: sum(signer(agent, aws) != first[aws] for agent, aws, _ in running) == 3)
    assert [(aws.requests[0][field], aws.requests[-1][field]) for _, aws, field in running] == [
        *[("token-of-pod", "token-of-later")] * 2,
        ("BASE", "ROTATED"),
    ]
    assert running[0][1].requests[0]["RoleArn"] == ROLE
    assert [aws.refusals for _, aws, _ in running] == [0, 0, 0]


@in_namespace
def test_requests_go_on_while_a_renewal_hangs_and_fail_by_name_once_it_is_too_late():
    aws = Aws()
    aws.lifetime_s = 5
    with connect(aws, **web_identity()) as agent:
        key = signer(agent, aws)
        aws.may_answer.clear()
        aws.failure = (403, "<Error><Code>AccessDenied</Code><Message>token-of-pod</Message>")
        expiry = aws.issued[key][1]
        time.sleep(max(0, expiry - 2 - time.time()))
        if time.time() < expiry - 1.5:  # unless this machine has overslept
            assert signer(agent, aws) == key
            until(lambda: len(aws.requests) > 1)
        aws.may_answer.set()
        time.sleep(max(0, expiry - time.time()))
        said = failure(agent)
        assert all(
            part in said for part in ("AWS_WEB_IDENTITY_TOKEN_FILE", ROLE, "403 AccessDenied")
        )
        assert not any("path" in request for request in aws.requests)
        assert aws.refusals == 0

        aws.failure, aws.lifetime_s = None, 3600

        def has_recovered():
            with contextlib.suppress(BackendError):
                return signer(agent, aws) != key

        until(has_recovered)


@in_namespace
def test_credentials_that_are_refused_early_are_fetched_again_but_not_for_every_request():
    aws = Aws()
    with connect(aws) as agent:
        aws.revoked.add(signer(agent, aws))
        started = time.monotonic()
        assert signer(agent, aws) == "KEY2"
        aws.revoked |= {f"KEY{i}" for i in range(20)}
        for _ in range(5):
            assert "HTTP 400" in failure(agent)
        assert len(aws.requests) <= 2 + (time.monotonic() - started) // 10


@in_namespace
def test_a_passing_refusal_needs_no_source_while_the_credentials_hold():
    aws = Aws()
    with connect(aws) as agent:
        key = signer(agent, aws)
        aws.failure = (403, "")
        aws.troubles.append("RequestTimeout")
        move(agent, "read", pages(1), agent.register_object("key").blocks(1))
    assert (aws.signers, len(aws.requests)) == ([key] * 3, 1)


@in_namespace
def test_a_process_that_asks_the_terminal_fails_at_once():
    os.setsid()
    _, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = "[default]\ncredential_process = head -n1 /dev/tty\n"
    with connect(Aws(), config, stall_timeout=20) as agent:
        assert "run it by hand" in failure(agent)
    assert not has_children()


@in_namespace
def test_roles_are_chained_onto_a_process():
    answer = {"Version": 1, "AccessKeyId": "PRINTED", "SecretAccessKey": "secret-of-it"}
    Path("an answer").write_text(json.dumps(answer))
    config = (
        '[profile printed]\ncredential_process = "cat" "an answer"\n'
        f"[profile 'first step']\nrole_arn = {ROLE}1\nsource_profile = printed\n"
        f"[default]\nrole_arn = {ROLE}2\nsource_profile = first step\nexternal_id = a&b\n"
        "role_session_name = decode\nduration_seconds = 1200\n"
    )
    aws = Aws()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with connect(aws, config) as agent:
        assert signer(agent, aws) == "KEY2"
    first, second = aws.requests
    assert (first["signer"], first["RoleArn"]) == ("PRINTED", f"{ROLE}1")
    assert (
        second.items()
        >= {
            "signer": "KEY1",
            "host": aws.url.removeprefix("http://"),
            "RoleArn": f"{ROLE}2",
            "ExternalId": "a&b",
            "RoleSessionName": "decode",
            "DurationSeconds": "1200",
        }.items()
    )
    with connect(aws, config, AWS_PROFILE="printed") as agent:
        assert signer(agent, aws) == "PRINTED"


@in_namespace
def test_instance_metadata_is_asked_only_where_the_profile_says():
    aws = Aws()
    with pytest.raises(BackendError, match="needs credentials"):
        connect(aws, AWS_CONTAINER_CREDENTIALS_FULL_URI="")
    config = "[default]\ncredential_source = Ec2InstanceMetadata\n"
    with pytest.raises(BackendError, match="AWS_EC2_METADATA_DISABLED"):
        connect(aws, config, AWS_EC2_METADATA_DISABLED="true")
    assert not aws.requests
    with connect(aws, config, AWS_EC2_METADATA_DISABLED="false") as agent:
        assert signer(agent, aws) == "KEY1"
    assert aws.requests[-1]["path"].endswith("/security-credentials/node")
    for source, base in [("Ec2InstanceMetadata", "KEY2"), ("EcsContainer", "KEY4")]:
        with connect(aws, f"[default]\nrole_arn = {ROLE}\ncredential_source = {source}\n") as agent:
            assert signer(agent, aws) != base
        assert aws.requests[-1]["signer"] == base
    keys = {"AWS_ACCESS_KEY_ID": "VARIABLE", "AWS_SECRET_ACCESS_KEY": "secret-of-it"}
    config = f"[default]\nrole_arn = {ROLE}\ncredential_source = Environment\n"
    with connect(aws, config, **keys) as agent:
        assert (signer(agent, aws), aws.requests[-1]["signer"]) == ("KEY6", "VARIABLE")


@in_namespace
def test_a_source_that_fails_is_named_and_no_other_is_tried():
    aws = Aws()
    old = {"AccessKeyId": "A", "SecretAccessKey": "B", "Expiration": "2001-01-01T00:00:00Z"}
    Path("old").write_text(json.dumps(old))
    Path("header").write_text(json.dumps({"AccessKeyId": "A\r\nHost: b", "SecretAccessKey": "B"}))
    for config, cause in [
        ("credential_process = echo secret-of-it; false", "credential_process of the AWS profile"),
        ("credential_process = cat old", "already expired"),
        ("credential_process = cat header", "access_key has a blank"),
        (f"web_identity_token_file = absent\nrole_arn = {ROLE}", "token: No such file"),
    ]:
        with connect(aws, f"[default]\n{config}\n{KEYS}") as agent:
            assert cause in failure(agent)
    assert not aws.requests
    aws.failure = (401, "token-of-pod is bad")
    with connect(aws) as agent:
        assert "FULL_URI): the server refused (HTTP 401)" in failure(agent)
    assert not aws.signers


@in_namespace
def test_a_source_that_is_down_or_talks_nonsense_says_so():
    aws = Aws()
    role = f"[default]\nrole_arn = {ROLE}\nsource_profile = default\n{KEYS}"
    aws.failure = (200, "<html></html>")
    with connect(aws, role) as agent:
        assert "Success" not in failure(agent)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = {"AWS_ENDPOINT_URL_STS": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        for config, variables in [(role, {}), ("", web_identity())]:
            with connect(aws, config, **down | variables) as agent:
                assert "connection refused" in failure(agent)


@in_namespace
def test_keys_that_vanish_from_a_profile_do_not_give_way_to_the_container():
    aws = Aws()
    with connect(aws, f"[default]\n{KEYS}") as agent:
        Path("config").write_text("")
        aws.revoked.add("BASE")
        assert "HTTP 400" in failure(agent)
    assert not aws.requests


@in_namespace
def test_a_process_that_hangs_ends_with_its_agent():
    os.mkfifo("alive")
    config = "[default]\ncredential_process = sleep 600 >alive\n"
    with connect(Aws(), config, stall_timeout=0.2) as agent:
        assert "no credentials came for 200 ms" in failure(agent)
        reader = open("alive")  # noqa: SIM115
    with reader:
        assert reader.read() == ""


@in_namespace
def test_a_forked_child_fetches_its_own_and_leaves_the_parents_fetch_alone():
    aws, other = Aws(), Aws()
    aws.may_answer.clear()
    with connect(aws, stall_timeout=0.2) as agent:
        assert not has_children()
        failure(agent)
        until(lambda: aws.requests)
        if not (child := os.fork()):
            agent.close()
            with connect(other) as own:
                os._exit(0 if own.query("OBJ", "key")[0] else 1)
        assert os.waitpid(child, 0)[1] == 0
        aws.may_answer.set()

        def is_served():
            try:
                return signer(agent, aws)
            except BackendError as error:
                assert "for 200 ms" in str(error)  # noqa: PT017

        until(is_served)
    assert not has_children()
    assert "libaws-c-auth" not in Path("/proc/self/maps").read_text()


@in_namespace
def test_sts_must_have_a_certificate_that_the_host_or_the_bundle_trusts():
    certificate = Path(os.environ["CERTIFICATE"])
    aws, sts = Aws(), Aws(certificate)
    sts.issued = aws.issued
    variables = web_identity() | {"AWS_ENDPOINT_URL_STS": sts.url}
    with connect(aws, **variables) as agent:
        assert "TLS" in failure(agent)
    with connect(aws, f"[default]\nca_bundle = {certificate}\n") as agent:
        assert signer(agent, aws) == "KEY1"
    hosts = Path("/etc/ssl/certs/ca-certificates.crt")
    if hosts.exists():
        subprocess.run(["mount", "--bind", certificate, hosts], check=True)
        with connect(aws) as agent:
            assert signer(agent, aws) == "KEY2"
