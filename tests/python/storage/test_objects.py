"""Objects on a real S3 server, with Amazon's own client as the witness."""

import hashlib
import threading

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from seaweed import ACCESS_KEY, BUCKET, SECRET_KEY
from storing import KIB, MIB, TIMEOUT_S, move, noise, pages, storage_agent

import kvferry
from kvferry import BackendError, Blocks


def contents(amazon_client, key):
    return amazon_client.get_object(Bucket=BUCKET, Key=key)["Body"].read()


def round_trip(agent, key, seed=1):
    source, back = noise(KIB, seed), pages(KIB)
    with agent.register_object(key) as stored:
        move(agent, "write", source, stored.blocks(KIB))
        move(agent, "read", back, stored.blocks(KIB))
    assert np.array_equal(back, source)
    return source.tobytes()


def test_a_large_object_goes_up_in_parts_and_comes_down_in_ranges(
    server, front, amazon_client, key
):
    source, back, order = noise(12 * MIB), pages(12 * MIB), np.random.default_rng(1).permutation(96)
    options = server.options | {"endpoint_override": front.endpoint, "part_size": 5 * MIB}
    with storage_agent("OBJ", **options) as agent:
        stored = agent.register_object(key)
        remote = Blocks([(i * 128 * KIB, 128 * KIB, stored.id) for i in order], "OBJ")
        move(agent, "write", source, remote, 128 * KIB)
        move(agent, "read", back, stored.blocks(12 * MIB))
    assert contents(amazon_client, key) == back.tobytes()
    assert np.array_equal(back.reshape(96, -1)[order], source.reshape(96, -1))
    assert [line.split()[0] for line in front.requests] == [
        "POST", *["PUT"] * 3, "POST", *["GET"] * 3, "HEAD"
    ]  # fmt: skip


def test_only_the_wanted_ranges_of_a_foreign_object_are_fetched(server, front, amazon_client, key):
    source, back = noise(4 * MIB), pages(4 * 100)
    amazon_client.put_object(Bucket=BUCKET, Key=key, Body=source.tobytes())
    offsets = [3 * MIB, 1000, 5, 3 * MIB + 50]
    with storage_agent("OBJ", **server.options | {"endpoint_override": front.endpoint}) as agent:
        stored = agent.register_object(key)
        move(agent, "read", back, Blocks([(at, 100, stored.id) for at in offsets], "OBJ"), 100)
    assert back.tobytes() == b"".join(source[at : at + 100].tobytes() for at in offsets)
    assert sorted(headers["Range"] for headers in front.headers) == [
        "bytes=3145728-3145827",
        "bytes=3145778-3145877",
        "bytes=5-1099",
    ]


def test_requests_run_at_once_and_connections_are_kept(server, front, key):
    together = threading.Barrier(8)

    def wait_for_the_others(exchange):
        together.wait(TIMEOUT_S)
        exchange.answer(*exchange.forward())

    front.misbehave(wait_for_the_others, "PUT")
    options = server.options | {"endpoint_override": front.endpoint, "num_threads": 8}
    with storage_agent("OBJ", **options) as agent:
        keys = [f"{key}/{i}" for i in range(40)]
        remote = Blocks([(0, KIB, agent.register_object(each).id) for each in keys], "OBJ")
        assert move(agent, "write", noise(40 * KIB), remote, KIB).operations == 40
        assert len(front.connections) == 8
        for _ in range(2):
            found = agent.query("OBJ", *keys, f"{key}/missing")
            assert [each and each.nbytes for each in found] == [KIB] * 40 + [None]
    assert len(front.connections) <= 8 + 16


def test_any_key_reaches_its_own_object(server, amazon_client, key):
    letters = st.characters(codec="utf-8", exclude_characters="\0/") | st.sampled_from("%?#&+= \\")
    with storage_agent("OBJ", **server.options) as agent:

        @settings(derandomize=True, deadline=None, max_examples=30, database=None)
        @given(st.text(letters, min_size=1, max_size=30))
        @example("a b+c%20d%2Fe")
        @example("?uploads=#fragment&acl")
        @example("line\r\nHost: elsewhere")
        @example("model@4@0@3f/\N{SNOWMAN}/<x>\"'")
        def check(text):
            assert round_trip(agent, key + text, len(text)) == contents(amazon_client, key + text)
            assert agent.query("OBJ", key + text)[0].nbytes == KIB

        check()


def test_keys_that_one_path_would_stand_for_stay_apart(server, amazon_client, key):
    forms = [
        "{}/k",
        "x/../{}/k",
        "x/%../{}/k",
        "./{}/k",
        "/{}/k",
        "{}//k",
        "{}/%/k",
        "{}/j/",
        "{}/j/.",
    ]
    keys = [form.format(key) for form in [*forms, "../cache/{}/k"]]
    with storage_agent("OBJ", **server.options) as agent:
        written = [round_trip(agent, each, seed) for seed, each in enumerate(keys)]
        back = pages(len(keys) * KIB)
        remote = Blocks([(0, KIB, agent.register_object(each).id) for each in keys], "OBJ")
        move(agent, "read", back, remote, KIB)
        assert all(agent.query("OBJ", *keys))
    assert back.tobytes() == b"".join(written)
    assert [contents(amazon_client, each) for each in keys[0:3:2]] == written[:2]


def test_escaping_can_be_turned_off(server, front, key):
    options = {"endpoint_override": front.endpoint, "escape_keys": "false"}
    with storage_agent("OBJ", **server.options | options) as agent:
        round_trip(agent, f"{key}/./k")
    assert front.requests[0] == f"PUT /{BUCKET}/{key}/./k"


def test_keys_that_s3_cannot_have_are_refused(server):
    with storage_agent("OBJ", **server.options) as agent:
        for use in (agent.register_object, lambda key: agent.query("OBJ", key)):
            with pytest.raises(kvferry.LimitError, match="1024 bytes"):
                use("k" * 1025)
            with pytest.raises(kvferry.InvalidError, match="NUL"):
                use("a\0b")
            with pytest.raises(kvferry.InvalidError, match="empty"):
                use("")


def test_tls_checks_the_certificate(server, certificate, key):
    options = server.options | {"endpoint_override": f"127.0.0.1:{server.tls_port}"}
    with storage_agent("OBJ", **options, ca_bundle=certificate) as agent:
        round_trip(agent, key)
    with storage_agent("OBJ", **options) as agent, pytest.raises(BackendError, match="certificate"):
        round_trip(agent, key)


def test_the_bucket_can_be_in_the_hosts_name(server, front, amazon_client, key):
    host = f"localhost:{front.server_port}"
    options = {"endpoint_override": host, "scheme": "http", "use_virtual_addressing": "true"}
    with storage_agent("OBJ", **server.options | options) as agent:
        assert round_trip(agent, key) == contents(amazon_client, key)
    assert (front.requests[0], front.headers[0]["Host"]) == (f"PUT /{key}", f"{BUCKET}.{host}")


def test_an_uploads_bytes_can_be_signed(server, front, key):
    options = {"endpoint_override": front.endpoint, "req_checksum": "supported"}
    with storage_agent("OBJ", **server.options | options) as agent:
        digest = hashlib.sha256(round_trip(agent, key)).hexdigest()
    assert front.headers[0]["x-amz-content-sha256"] == digest


def test_the_variables_serve_and_proxies_are_ignored(server, front, monkeypatch, key):
    proxies = dict.fromkeys(["http_proxy", "ALL_PROXY"], front.endpoint) | {"no_proxy": ""}
    for name, value in (server.variables | proxies).items():
        monkeypatch.setenv(name, value)
    with storage_agent("OBJ") as agent:
        round_trip(agent, key)
    assert not front.connections


def test_a_profile_serves_as_windows_saves_it(server, front, tmp_path, monkeypatch, key):
    credentials = (
        "\ufeff[default]\naws_access_key_id=other\naws_secret_access_key=other\n; a remark\n"
        f"[ cache ]\n# aws_access_key_id = old\naws_access_key_id = {ACCESS_KEY}\n"
        f"aws_secret_access_key = {SECRET_KEY} \n"
    )
    config = (
        f"[profile cache]\ns3 =\n  region = nested\nregion=eu-west-9\nendpoint_url={front.endpoint}"
    )
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(credentials, "utf-8", newline="\r\n")
    (tmp_path / ".aws/config").write_text(config)
    monkeypatch.delenv("AWS_CONFIG_FILE")
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_PROFILE", "cache")
    with storage_agent("OBJ", bucket=BUCKET) as agent:
        round_trip(agent, key)
    assert "/eu-west-9/s3/" in front.headers[0]["Authorization"]


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path / "credentials"


def profile_text(front, line="{} = {}\n"):
    entries = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    entries |= {"region": "eu-west-9", "endpoint_url": front.endpoint}
    return "[default]\n" + "".join(line.format(*entry) for entry in entries.items())


@pytest.mark.parametrize(
    "line",
    [
        "{} = {}\r",
        '{} = "{}"\n',
        "{}='{}'\t; checked\n",
        "{} = {}  # checked\n",
        "{}\u00a0=\u00a0{}\u00a0\n",
        "{}: {}\n",
        "  {} = {}\n  # indented\n",
    ],
)
def test_a_profile_serves_however_it_was_typed(server, front, profile, key, line):
    profile.write_text(profile_text(front, line), "utf-8", newline="")
    with storage_agent("OBJ", bucket=BUCKET) as agent:
        round_trip(agent, key)
    assert "/eu-west-9/s3/" in front.headers[0]["Authorization"]


def test_a_profile_in_utf16_is_refused(server, front, profile):
    profile.write_text(profile_text(front), "utf-16")
    with pytest.raises(BackendError, match=r"credentials: .*save it as UTF-8"):
        storage_agent("OBJ", bucket=BUCKET)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bucket": ""}, "needs the option bucket"),
        ({"bucket": "a/../b"}, "bucket 'a/../b' must be"),
        ({"region": "x\r\nHost: y"}, "region"),
        ({"endpoint_override": "ftp://127.0.0.1"}, "endpoint must be"),
        ({"endpoint_override": "127.0.0.1:99999"}, "endpoint must be"),
        ({"endpoint_override": "http://127.0.0.1/path?query"}, "endpoint must be"),
        ({"endpoint_override": f"http://me:{SECRET_KEY}@127.0.0.1"}, "a password"),
        ({"access_key": "", "secret_key": ""}, "needs credentials"),
        ({"session_token": f"{SECRET_KEY}\r\nHost: y"}, "session_token has a blank"),
        ({"max_attempts": "0"}, "1 to 1000"),
        ({"req_checksum": "always"}, "required or supported"),
        ({"part_size": "1000"}, "part_size"),
    ],
)
def test_bad_settings_are_refused_at_the_start(server, change, cause):
    with pytest.raises(BackendError, match=cause) as caught:
        storage_agent("OBJ", **server.options | change)
    assert SECRET_KEY not in str(caught.value)


def test_the_attempts_in_aws_settings_are_clamped(server, monkeypatch, capfd):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3000")
    storage_agent("OBJ", **server.options | {"max_attempts": ""}).close()
    assert "is 3000, and kvferry takes 1 to 1000; using 1000" in capfd.readouterr().err


def test_without_settings_it_starts_and_then_says_what_it_lacks():
    with storage_agent("OBJ") as agent:
        with pytest.raises(BackendError, match="needs the option bucket"):
            agent.register_object("key")
        with pytest.raises(BackendError, match="needs the option bucket"):
            agent.query("OBJ", "key")
