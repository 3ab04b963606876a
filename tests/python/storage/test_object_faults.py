"""A store that refuses, dies or stalls: each is an error with its cause, and leaves nothing."""

import contextlib
import os
import socket
import subprocess
import threading
import time

import numpy as np
import pytest
from seaweed import ACCESS_KEY, BUCKET, SECRET_KEY, reserve_port
from storing import KIB, MIB, TIMEOUT_S, in_new_process, move, noise, pages, storage_agent
from unreliable import Unreliable, die, lose_answer, refuse, send_blanks, stall

import kvferry
from kvferry import BackendError, Blocks

LARGE = 11 * MIB
TOKEN = "FwoGZXIvYXdzEToken0123456789"


@pytest.fixture
def connect(server, front):
    def connect(**changes):
        usual = {"endpoint_override": front.endpoint, "max_attempts": 2, "part_size": 5 * MIB}
        return storage_agent("OBJ", **server.options | usual | changes)

    return connect


@pytest.fixture
def agent(connect):
    with connect() as agent:
        yield agent


@pytest.fixture
def stored(agent, amazon_client, key):
    amazon_client.put_object(Bucket=BUCKET, Key=key, Body=b"\7" * MIB)
    return agent.register_object(key)


def uploads_of(amazon_client, key):
    return amazon_client.list_multipart_uploads(Bucket=BUCKET, Prefix=key).get("Uploads", [])


def objects_of(amazon_client, key):
    return amazon_client.list_objects_v2(Bucket=BUCKET, Prefix=key).get("Contents", [])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"secret_key": "wrong"}, "refused the credentials.*403"),
        ({"access_key": "nobody"}, "refused the credentials.*403"),
        ({"bucket": "absent"}, "bucket does not exist .*'absent'"),
    ],
)
def test_a_wrong_account_is_no_cache_miss(connect, front, key, changes, cause):
    with connect(**changes) as agent:
        with pytest.raises(BackendError, match=cause):
            move(agent, "read", pages(KIB), agent.register_object(key).blocks(KIB))
        assert len(front.requests) == 1
        with pytest.raises(BackendError, match=cause):
            agent.query("OBJ", key)


def test_a_wrong_clock_is_not_taken_for_wrong_credentials(agent, stored, front):
    front.misbehave(refuse(403, "RequestTimeTooSkewed"))
    with pytest.raises(BackendError, match="clock is too far from the server's"):
        move(agent, "read", pages(KIB), stored.blocks(KIB))


def test_misses_are_named(agent, stored):
    with pytest.raises(BackendError, match=r"object 'absent'.*no such object"):
        move(agent, "read", pages(KIB), agent.register_object("absent").blocks(KIB))
    for offset in (MIB - 1, MIB, 2**63):
        with pytest.raises(BackendError, match="past the end"):
            move(agent, "read", pages(KIB), stored.blocks(KIB, offset=offset))


@pytest.mark.parametrize("offsets", [[KIB], [0, 2 * KIB], [0, 0]])
def test_a_write_to_part_of_an_object_is_refused(agent, stored, front, offsets):
    remote = Blocks([(at, KIB, stored.id) for at in offsets], "OBJ")
    with pytest.raises(kvferry.InvalidError, match="written whole"):
        move(agent, "write", noise(len(offsets) * KIB), remote, KIB)
    assert not front.requests


@pytest.mark.parametrize(
    "fault",
    [
        refuse(500, "InternalError"),
        refuse(503, "SlowDown"),
        refuse(429, ""),
        refuse(400, "InvalidRequest", "Invalid Request"),
        refuse(400, "BadDigest"),
        die,
    ],
    ids=["500", "503", "429", "bystander", "damaged", "death"],
)
def test_passing_trouble_is_tried_again(agent, front, key, fault):
    source, back, stored = noise(MIB), pages(MIB), agent.register_object(key)
    for op, array in [("write", source), ("read", back)]:
        front.misbehave(fault, times=1)
        move(agent, op, array, stored.blocks(MIB))
    assert np.array_equal(back, source)
    assert len(front.requests) == 4


def test_retries_back_off_and_end(connect, front, key):
    front.misbehave(refuse(503, "SlowDown", "Reduce your rate"))
    with connect(max_attempts=4) as agent:
        start = time.monotonic()
        with pytest.raises(BackendError, match=r"503 SlowDown: Reduce your rate.*after 4 attempts"):
            move(agent, "write", noise(KIB), agent.register_object(key).blocks(KIB))
    assert time.monotonic() - start >= 0.05 + 0.1 + 0.2
    assert len(front.requests) == 4


@pytest.mark.parametrize("op", ["read", "write"])
def test_a_server_that_keeps_dying_is_an_error(agent, stored, front, op):
    front.misbehave(die)
    with pytest.raises(BackendError, match=f"connection to {front.endpoint} failed"):
        move(agent, op, pages(MIB), stored.blocks(MIB))


def test_a_dead_server_ends_a_long_request_at_once(connect):
    memory = pages(5000)
    with contextlib.ExitStack() as stack:
        nobody = f"http://127.0.0.1:{reserve_port(stack)}"
        agent = stack.enter_context(connect(endpoint_override=nobody))
        agent.register(memory)
        remote = Blocks([(0, 1, agent.register_object(f"k{i}").id) for i in range(5000)], "OBJ")
        request = agent.read(Blocks.of(memory, block_bytes=1), "me", remote)
        with pytest.raises(BackendError, match="5000 of 5000 descriptors failed"):
            request.wait(TIMEOUT_S)
        assert request.report().operations < 200
        assert request.failures()[4999] is kvferry.DisconnectedError


def test_a_stalled_server_is_given_up(connect, stored, front, key):
    front.misbehave(stall)
    with connect(stall_timeout=0.2) as agent:
        for op in ("read", "write"):
            with pytest.raises(BackendError, match="stalled for 200 ms"):
                move(agent, op, pages(MIB), agent.register_object(key).blocks(MIB))
        with pytest.raises(BackendError, match="stalled for 200 ms"):
            agent.query("OBJ", key)


def test_a_silent_connection_is_left_for_a_new_one(connect, stored, front, key):
    """All at once, since each takes seconds. The stall timeout is out of reach."""
    for line in (f"GET /{BUCKET}/{key}", "PUT", "HEAD"):
        front.misbehave(stall, line, times=1)
    memory = pages(MIB)
    with connect(stall_timeout=10 * TIMEOUT_S) as agent, agent.register(memory):
        source = noise(KIB)
        agent.register(source)
        started = time.monotonic()
        requests = [
            agent.read(memory, "me", agent.register_object(key).blocks(MIB)),
            agent.write(source, "me", agent.register_object(f"new{key}").blocks(KIB)),
        ]
        assert agent.query("OBJ", key)[0].nbytes == MIB
        for request in requests:
            request.wait(TIMEOUT_S)
            assert request.report().operations == 2
        assert time.monotonic() - started < 25
    assert (memory == 7).all()


def test_a_put_that_was_left_does_not_land_over_the_next(connect, front, amazon_client, key):
    landings = threading.Semaphore(0)

    def store_late(exchange):
        body = exchange.take_body()
        exchange.take_body = lambda: body
        front.resumed.wait(60)
        exchange.forward()
        landings.release()

    front.misbehave(store_late, "PUT", times=2)
    older, newer = noise(KIB), {f"{key}{size}": noise(size, seed=2) for size in (KIB, LARGE)}
    with connect(stall_timeout=10) as agent, agent.register(older, *newer.values()):

        def write(name, array):
            return agent.write(array, "me", agent.register_object(name).blocks(array.nbytes))

        for request in [write(name, older) for name in newer]:
            request.wait(TIMEOUT_S)
        requests = [write(*each) for each in newer.items()]
        write(key, older).wait(TIMEOUT_S)
        time.sleep(0.7)
        front.resumed.set()
        for request in requests:
            assert landings.acquire(timeout=TIMEOUT_S)
            request.wait(TIMEOUT_S)
    for name, array in newer.items():
        assert amazon_client.get_object(Bucket=BUCKET, Key=name)["Body"].read() == array.tobytes()


def test_the_kernel_sends_no_more_of_a_put_that_was_given_up(connect, key):
    source = noise(32 * KIB)
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * KIB)
        deaf.bind(("127.0.0.1", 0))
        deaf.listen()
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with (
            connect(endpoint_override=endpoint, stall_timeout=0.5) as agent,
            pytest.raises(kvferry.Error, match="stalled"),
        ):
            move(agent, "write", source, agent.register_object(key).blocks(source.nbytes))
        connection, _ = deaf.accept()
        with connection, connection.makefile("rb") as stream, pytest.raises(ConnectionResetError):
            stream.read()


def test_a_slow_server_that_is_alive_is_not_left(connect, stored, front, key):
    """Each takes longer than a silent connection may."""

    def take_slowly(exchange):
        body = b""
        while len(body) < 256 * KIB:
            time.sleep(0.07)
            body += exchange.rfile.read(4 * KIB)
        exchange.take_body = lambda: body
        exchange.answer(*exchange.forward())

    def give_slowly(exchange):
        exchange.answer(206, {"Content-Range": f"bytes 0-19/{MIB}", "Content-Length": 20}, b"")
        for _ in range(20):
            time.sleep(0.2)
            exchange.wfile.write(b"\7")

    def complete_slowly(exchange):
        answer = exchange.forward()
        time.sleep(4)
        exchange.answer(*answer)

    front.misbehave(complete_slowly, "POST", "uploadId=")
    with Unreliable(front.back) as narrow, connect(stall_timeout=TIMEOUT_S) as agent:
        narrow.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
        narrow.misbehave(take_slowly, "PUT")
        narrow.misbehave(give_slowly, "GET")
        large, small, back = noise(5 * MIB + 1), noise(256 * KIB), pages(20)
        agent.register(large)
        upload = agent.write(large, "me", agent.register_object(f"a{key}").blocks(large.nbytes))
        with connect(endpoint_override=narrow.endpoint, stall_timeout=TIMEOUT_S) as slow:
            slow.register(small, back)
            for request in [
                slow.write(small, "me", slow.register_object(f"b{key}").blocks(small.nbytes)),
                slow.read(back, "me", slow.register_object(key).blocks(20)),
            ]:
                request.wait(TIMEOUT_S)
        upload.wait(TIMEOUT_S)
        assert len(narrow.requests) == 2
    assert sum(line.startswith("POST") and "uploadId=" in line for line in front.requests) == 1


def test_a_deadline_ends_a_stalled_request_and_one_that_waits_behind_it(
    connect, stored, front, key
):
    memory = pages(MIB)
    front.misbehave(stall, times=2)
    with connect(num_threads=1, stall_timeout=10 * TIMEOUT_S) as agent:
        agent.register(memory)
        remote = agent.register_object(key).blocks(MIB)
        ahead = agent.read(memory, "me", remote, deadline=10 * TIMEOUT_S)
        assert front.stalled.wait(TIMEOUT_S)
        behind = agent.read(memory, "me", remote, deadline=0.1)
        with pytest.raises(kvferry.StalledError, match="deadline of 100 ms"):
            behind.wait(TIMEOUT_S)
        assert not ahead.done()
        ahead.cancel()

        behind.repost()
        with pytest.raises(kvferry.StalledError, match="deadline of 100 ms"):
            behind.wait(TIMEOUT_S)
        assert behind.failures() == {0: kvferry.StalledError}
        memory[:] = 1
        front.recover()
        front.resumed.set()
        move(agent, "read", pages(MIB), remote)
    assert (memory == 1).all()


def test_a_released_read_writes_no_more(agent, stored, front):
    memory = pages(MIB)
    agent.register(memory)
    front.misbehave(stall, times=1)
    request = agent.read(memory, "me", stored.blocks(MIB))
    assert front.stalled.wait(TIMEOUT_S)
    request.close()
    memory[:] = 1
    front.resumed.set()
    move(agent, "read", pages(MIB), stored.blocks(MIB))
    assert (memory == 1).all()


@pytest.mark.parametrize(
    ("fault", "line", "cause"),
    [
        (refuse(500, "InternalError"), ["partNumber=2"], "part 2 of 3.*InternalError"),
        (die, ["partNumber=3"], "part 3 of 3: the connection"),
        (refuse(403, "AccessDenied"), ["POST", "uploads="], "cannot start a multipart upload"),
        (refuse(200, "InternalError"), ["POST", "uploadId="], "cannot complete.*InternalError"),
    ],
    ids=["refused", "death", "start", "end"],
)
def test_a_failed_upload_leaves_no_object_and_no_parts(
    agent, front, amazon_client, key, fault, line, cause
):
    source = noise(LARGE + KIB)
    agent.register(source)
    front.misbehave(fault, f"{key}/large", *line)
    large, small = (agent.register_object(f"{key}/{name}") for name in ("large", "small"))
    local = Blocks.of(source[:MIB], source[MIB:LARGE], source[LARGE:])
    rows = [(0, MIB, large.id), (MIB, LARGE - MIB, large.id), (0, KIB, small.id)]
    request = agent.write(local, "me", Blocks(rows, "OBJ"))
    with pytest.raises(BackendError, match=cause):
        request.wait(TIMEOUT_S)
    assert sorted(request.failures()) == [0, 1]
    assert [each["Key"] for each in objects_of(amazon_client, key)] == [f"{key}/small"]
    assert uploads_of(amazon_client, key) == []

    front.recover()
    request.repost()
    request.wait(TIMEOUT_S)
    assert [each["Size"] for each in objects_of(amazon_client, key)] == [LARGE, KIB]


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_a_stopped_upload_leaves_no_object_and_no_parts(connect, front, amazon_client, key, ending):
    source = noise(LARGE)
    front.misbehave(stall, "partNumber=2")
    with connect(num_threads=1) as agent:
        agent.register(source)
        request = agent.write(source, "me", agent.register_object(key).blocks(LARGE))
        assert front.stalled.wait(TIMEOUT_S)
        assert len(uploads_of(amazon_client, key)) == 1
        request.cancel() if ending == "cancel" else agent.close()
        assert uploads_of(amazon_client, key) == objects_of(amazon_client, key) == []


def test_parts_on_a_dead_server_go_when_it_is_back(agent, front, amazon_client, key):
    front.misbehave(die, "partNumber=2")
    front.misbehave(die, "DELETE")
    with pytest.raises(BackendError):
        move(agent, "write", noise(LARGE), agent.register_object(key).blocks(LARGE))
    assert len(uploads_of(amazon_client, key)) == 1
    front.recover()
    move(agent, "write", noise(KIB), agent.register_object(f"other{key}").blocks(KIB))
    give_up = time.monotonic() + TIMEOUT_S
    while uploads_of(amazon_client, key):
        assert time.monotonic() < give_up
    assert objects_of(amazon_client, key) == []


@pytest.mark.parametrize(
    ("refusal", "uploads_left"),
    [(refuse(503, "SlowDown"), 0), (refuse(403, "AccessDenied"), 1)],
    ids=["busy", "forbidden"],
)
def test_an_abort_is_given_up_only_if_its_refusal_is_final(
    connect, front, amazon_client, key, refusal, uploads_left
):
    swept = threading.Event()

    def refuse_sweep(exchange):
        refusal(exchange)
        swept.set()

    front.misbehave(die, "partNumber=2")
    front.misbehave(refusal, "DELETE", times=1)
    front.misbehave(refuse_sweep, "DELETE", times=1)
    with connect(max_attempts=1) as agent:
        with pytest.raises(BackendError):
            move(agent, "write", noise(LARGE), agent.register_object(key).blocks(LARGE))
        move(agent, "write", noise(KIB), agent.register_object(f"other{key}").blocks(KIB))
        assert swept.wait(TIMEOUT_S)
    assert len(uploads_of(amazon_client, key)) == uploads_left


def test_no_request_waits_for_the_abort_of_an_earlier_one(agent, front, key):
    front.misbehave(die, "partNumber=2")
    front.misbehave(die, "DELETE")
    with pytest.raises(BackendError):
        move(agent, "write", noise(LARGE), agent.register_object(key).blocks(LARGE))
    front.recover()
    memory, was_done, remote = noise(KIB), [], agent.register_object(f"other{key}").blocks(KIB)
    agent.register(memory)
    posted = threading.Event()

    def look_and_stall(exchange):
        posted.wait(TIMEOUT_S)
        was_done.append(request.done())
        stall(exchange)

    front.misbehave(look_and_stall, "DELETE", times=1)
    request = agent.write(memory, "me", remote)
    posted.set()
    assert front.stalled.wait(TIMEOUT_S)
    assert was_done == [True]
    front.requests.clear()
    for _ in range(3):
        agent.write(memory, "me", remote).wait(TIMEOUT_S)
    assert [line.split()[0] for line in front.requests] == ["PUT"] * 3


@pytest.mark.parametrize("later", [refuse(404, "NoSuchUpload"), die], ids=["unknown", "dead"])
def test_an_upload_whose_last_answer_is_lost_is_done(agent, front, amazon_client, key, later):
    source = noise(LARGE)
    front.misbehave(lose_answer, "POST", "uploadId=", times=1)
    front.misbehave(later, "POST", "uploadId=")
    move(agent, "write", source, agent.register_object(key).blocks(LARGE))
    assert amazon_client.get_object(Bucket=BUCKET, Key=key)["Body"].read() == source.tobytes()

    with pytest.raises(BackendError, match="cannot complete"):  # the older object is no proof
        move(agent, "write", noise(LARGE, 2), agent.register_object(key).blocks(LARGE))


def test_blanks_are_awaited_for_long_only_at_the_end_of_an_upload_and_not_for_ever(
    connect, front, key
):
    front.misbehave(send_blanks, "PUT")
    with connect(stall_timeout=0.2) as agent, pytest.raises(BackendError, match="for 200 ms"):
        move(agent, "write", noise(KIB), agent.register_object(key).blocks(KIB))

    front.recover()
    started = "<UploadId>id</UploadId>"
    front.misbehave(lambda exchange: exchange.answer(200, [], started.encode()), "uploads=")
    front.misbehave(lambda ex: (ex.take_body(), ex.answer(200, {"ETag": "e"}, b"")), "PUT")
    front.misbehave(send_blanks, "POST")
    with connect(stall_timeout=0.2) as agent:
        remote = agent.register_object(key).blocks(5 * MIB + 1)
        for _ in range(20):  # a busy machine can be silent for that long
            with pytest.raises(BackendError, match="stalled") as caught:
                move(agent, "write", pages(5 * MIB + 1), remote)
            if "for 200 ms" not in str(caught.value):
                break
    caught.match("cannot complete.*stalled for 4000 ms")


def read_from_a_named_host():
    options = {"access_key": "a", "secret_key": "b", "bucket": BUCKET}
    with (
        storage_agent("OBJ", 0.1, endpoint_override="http://store.invalid", **options) as agent,
        pytest.raises(BackendError, match="stalled for 100 ms"),
    ):
        move(agent, "read", pages(KIB), agent.register_object("k").blocks(KIB))


def test_a_name_lookup_that_hangs_is_left_behind(tmp_path):
    """With no network, and a hosts file that nobody ever writes."""
    os.mkfifo(tmp_path / "hosts")
    mount = f'mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "--net", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace may be made here")
    in_new_process(read_from_a_named_host, prefix=prefix)


def test_a_profiles_credentials_are_read_again_when_they_are_refused(
    connect, front, tmp_path, monkeypatch, key
):
    def rotate(secret):
        text = f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={secret}\n"
        (tmp_path / "credentials").write_text(text)

    rotate("outdated")
    (tmp_path / "config").write_text("[default]\naws_session_token=of-other-keys\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with connect(access_key="", secret_key="", max_attempts=1) as agent:
        remote = agent.register_object(key).blocks(KIB)
        for damage in (lambda: None, lambda: rotate("")):
            damage()
            with pytest.raises(BackendError, match="refused the credentials"):
                move(agent, "write", noise(KIB), remote)
        assert len(front.requests) == 2
        rotate(SECRET_KEY)
        move(agent, "write", noise(KIB), remote)
        move(agent, "read", pages(KIB), remote)
        assert len(front.requests) == 5
        front.misbehave(refuse(400, "ExpiredToken"))
        with pytest.raises(BackendError, match="have expired"):
            move(agent, "read", pages(KIB), remote)
    assert not any("x-amz-security-token" in headers for headers in front.headers)


def test_an_object_that_is_replaced_between_two_ranges_is_not_mixed(
    connect, stored, front, amazon_client, key
):
    def replace_afterwards(exchange):
        answer = exchange.forward()
        amazon_client.put_object(Bucket=BUCKET, Key=key, Body=b"\1" * MIB)
        exchange.answer(*answer)

    front.misbehave(replace_afterwards, times=1)
    with connect(num_threads=1) as agent, pytest.raises(BackendError, match="was replaced"):
        move(
            agent,
            "read",
            pages(2),
            Blocks([(0, 1, agent.register_object(key).id, MIB - 1, 2)], "OBJ"),
            1,
        )


def test_a_server_that_ignores_the_range_never_gives_the_wrong_bytes(agent, stored, front):
    front.misbehave(lambda exchange: exchange.answer(200, [], bytes(range(200))))
    memory = pages(20)
    move(agent, "read", memory[:10], stored.blocks(10))
    with pytest.raises(BackendError, match="another range"):
        move(agent, "read", memory[10:], stored.blocks(10, offset=50))
    assert memory.tolist() == [*range(10), *[0] * 10]


def test_a_redirection_is_not_followed(server, agent, stored, front):
    with Unreliable(server.port) as elsewhere:
        front.misbehave(refuse(307, "TemporaryRedirect", headers={"Location": elsewhere.endpoint}))
        with pytest.raises(BackendError, match="redirects"):
            move(agent, "read", pages(KIB), stored.blocks(KIB))
        assert not elsewhere.connections


def print_a_failure(endpoint):
    options = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY, "session_token": TOKEN}
    with storage_agent("OBJ", endpoint_override=endpoint, bucket=BUCKET, **options) as agent:
        with pytest.raises(BackendError) as caught:
            move(agent, "read", pages(KIB), agent.register_object("k").blocks(KIB))
        print(caught.value)


def test_secrets_reach_no_log_even_if_the_server_quotes_them(front, monkeypatch):
    monkeypatch.setenv("KVFERRY_LOG_LEVEL", "DEBUG")
    front.misbehave(refuse(500, "InternalError", f"your key is {SECRET_KEY}"), times=1)
    front.misbehave(refuse(400, "InvalidToken", f"x-amz-security-token:{TOKEN} is bad"))
    said = in_new_process(print_a_failure, front.endpoint)
    assert "tries a GET again" in said
    assert "InvalidToken" in said
    assert SECRET_KEY not in said
    assert TOKEN not in said
    assert front.headers[0]["x-amz-security-token"] == TOKEN
    assert "x-amz-security-token, Signature" in front.headers[0]["Authorization"]
