"""What an upload carries, and what a download notices. SeaweedFS keeps no checksums, so the front
adds the headers that Amazon's S3 would."""

import base64
import zlib
from functools import partial

import numpy as np
import pytest
from seaweed import BUCKET
from storing import KIB, MIB, TIMEOUT_S, move, noise, pages, storage_agent
from unreliable import refuse

from kvferry import BackendError, Blocks

LARGE = 5 * MIB + 12345
CRC32C = "x-amz-checksum-crc32c"
# Of "123456789", by which each CRC is defined.
CHECK_VALUES = {"crc32c": "e3069283", "crc32": "cbf43926", "crc64nvme": "ae8b14860a799888"}


def in_base64(digits):
    return base64.b64encode(bytes.fromhex(digits)).decode()


def crc32c(data):
    table = list(range(256))
    for _ in range(8):
        table = [value >> 1 ^ (0x82F63B78 if value & 1 else 0) for value in table]
    crc = 0xFFFFFFFF
    for byte in bytes(data):
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    return in_base64(f"{crc ^ 0xFFFFFFFF:08x}")


def changed(exchange, damage=False, headers=()):
    status, own_headers, body = exchange.forward()
    if damage and body:
        body = bytes([body[0] ^ 1]) + body[1:]
    asked = exchange.headers["x-amz-checksum-mode"] == "ENABLED"
    exchange.answer(status, dict(own_headers) | dict(headers if asked else ()), body)


damage = partial(changed, damage=True)


@pytest.fixture
def connect(server, front):
    usual = {"endpoint_override": front.endpoint, "max_attempts": 2, "part_size": 5 * MIB}
    return lambda **changes: storage_agent("OBJ", **server.options | usual | changes)


@pytest.mark.parametrize("nbytes", [1, 9, 3 * 4096, 100_003])
def test_a_damaged_download_is_fetched_again_or_fails(connect, front, key, nbytes):
    source, back = noise(nbytes), pages(nbytes)
    with connect() as agent:
        remote = agent.register_object(key).blocks(nbytes)
        move(agent, "write", source, remote)
        assert front.headers[0][CRC32C] == crc32c(source)
        front.misbehave(damage, times=1)
        assert move(agent, "read", back, remote).operations == 2
        assert np.array_equal(back, source)
        front.misbehave(damage)
        with pytest.raises(BackendError, match=r"checksum .* after 2 attempts"):
            move(agent, "read", back, remote)


def test_ranges_are_checked_together_and_fail_together(connect, front, key):
    source, back = noise(6 * MIB), pages(6 * MIB)
    with connect(part_size=8 * MIB) as agent:
        move(agent, "write", source, agent.register_object(key).blocks(6 * MIB))
    with connect() as agent, agent.register(back):
        stored = agent.register_object(key)
        request = agent.read(Blocks.of(back, block_bytes=MIB), "me", stored.blocks(MIB, 6))
        request.wait(TIMEOUT_S)
        assert np.array_equal(back, source)
        front.misbehave(damage, times=1)
        request.repost()
        with pytest.raises(BackendError, match="checksum"):
            request.wait(TIMEOUT_S)
        assert len(request.failures()) == 6
        # As many bytes as the object has, but not all of its bytes.
        rows = [(at * MIB, MIB, stored.id) for at in (0, 1, 1, 3, 4, 5)]
        agent.read(Blocks.of(back, block_bytes=MIB), "me", Blocks(rows, "OBJ")).wait(TIMEOUT_S)


def test_a_multipart_upload_has_checksums_and_the_servers_is_checked(connect, front, key):
    source, bodies = noise(LARGE), []

    def note_body(exchange):
        bodies.append(body := exchange.take_body())
        exchange.take_body = lambda: body
        exchange.answer(*exchange.forward())

    front.misbehave(note_body, "POST", "uploadId=")
    with connect(num_threads=1) as agent:
        remote = agent.register_object(key).blocks(LARGE)
        move(agent, "write", source, remote)
        start, first, last, _ = front.headers
        assert start["x-amz-checksum-algorithm"] == "CRC32C"
        assert start["x-amz-checksum-type"] == "FULL_OBJECT"
        assert last[CRC32C] == crc32c(source[5 * MIB :])
        for part in first, last:
            assert f"<ChecksumCRC32C>{part[CRC32C]}</ChecksumCRC32C></Part>" in bodies[0].decode()

        whole = {CRC32C: crc32c(source), "x-amz-checksum-type": "FULL_OBJECT"}
        front.misbehave(partial(changed, headers=whole), "HEAD")
        front.misbehave(partial(changed, headers={CRC32C: first[CRC32C]}), "GET", times=2)
        move(agent, "read", pages(LARGE), remote)
        front.misbehave(damage, "GET", times=1)
        with pytest.raises(BackendError, match="checksum"):
            move(agent, "read", pages(LARGE), remote)
    with connect(part_size=8 * MIB) as agent:
        front.misbehave(damage, "GET", times=1)
        with pytest.raises(BackendError, match="checksum"):
            move(agent, "read", pages(LARGE), agent.register_object(key).blocks(LARGE))


@pytest.mark.parametrize("name", CHECK_VALUES)
def test_another_programs_checksum_is_checked(connect, front, amazon_client, key, name):
    amazon_client.put_object(Bucket=BUCKET, Key=key, Body=b"123456789")
    header, value = f"x-amz-checksum-{name}", in_base64(CHECK_VALUES[name])
    front.misbehave(partial(changed, headers={header: value}), times=2)
    front.misbehave(partial(changed, headers={header: "AAAAAA==-3"}), times=1)
    front.misbehave(partial(damage, headers={header: value}))
    with connect() as agent:
        stored = agent.register_object(key)
        for nbytes in (9, 5, 9):
            assert move(agent, "read", pages(nbytes), stored.blocks(nbytes)).operations == 1
        with pytest.raises(BackendError, match="checksum"):
            move(agent, "read", pages(9), stored.blocks(9))


def test_a_long_crc32_is_zlibs(connect, front, amazon_client, key):
    source = noise(MIB + 3).tobytes()
    amazon_client.put_object(Bucket=BUCKET, Key=key, Body=source)
    header = {"x-amz-checksum-crc32": in_base64(f"{zlib.crc32(source):08x}")}
    front.misbehave(partial(damage, headers=header), times=1)
    front.misbehave(partial(changed, headers=header))
    with connect() as agent:
        remote = agent.register_object(key).blocks(MIB + 3)
        assert move(agent, "read", pages(MIB + 3), remote).operations == 2


@pytest.mark.parametrize("nbytes", [KIB, LARGE])
def test_objects_without_a_checksum_still_read(connect, front, monkeypatch, key, nbytes):
    source, back = noise(nbytes), pages(nbytes)
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    with connect() as agent:
        remote = agent.register_object(key).blocks(nbytes)
        move(agent, "write", source, remote)
        assert not any(
            "crc" in name or "checksum" in name for each in front.headers for name in each
        )
        move(agent, "read", back, remote)
    assert np.array_equal(back, source)


def test_checking_can_be_turned_off(connect, front, key):
    front.misbehave(damage, "GET")
    with connect(resp_checksum="required") as agent:
        remote = agent.register_object(key).blocks(KIB)
        move(agent, "write", noise(KIB), remote)
        assert move(agent, "read", pages(KIB), remote).operations == 1


def test_a_checksum_of_parts_that_lacks_their_count_is_not_taken_for_the_objects(
    connect, front, key
):
    """MinIO gives such for what it stored before April 2023."""
    source, back = noise(LARGE), pages(LARGE)
    front.misbehave(partial(changed, headers={CRC32C: "1yLc4A==", "ETag": '"abc-2"'}), "HEAD")
    front.misbehave(partial(changed, headers={CRC32C: "1yLc4A==", "ETag": '"abc-2"'}), "GET")
    for part_size in (5 * MIB, 8 * MIB):
        with connect(part_size=part_size) as agent:
            remote = agent.register_object(key).blocks(LARGE)
            move(agent, "write", source, remote)
            move(agent, "read", back, remote)
        assert np.array_equal(back, source)


def refuse_header(start, *answer):
    def fault(exchange):
        if any(name.startswith(start) for name in exchange.headers):
            refuse(*answer)(exchange)
        else:
            exchange.answer(*exchange.forward())

    return fault


@pytest.mark.parametrize(
    ("start", "answer", "warnings"),
    [
        ("x-amz-checksum", (400, "InvalidArgument", "Unsupported header 'x-amz-checksum-'"), 3),
        ("x-amz-checksum-type", (501, "NotImplemented"), 1),
    ],
    ids=["none", "none of a whole multipart object"],
)
def test_a_server_that_takes_no_checksums_still_serves(
    connect, front, capfd, key, start, answer, warnings
):
    front.misbehave(refuse_header(start, *answer))
    with connect(max_attempts=1) as agent:
        stored = agent.register_object(key)
        for nbytes in (LARGE, KIB, LARGE, KIB):
            source, back = noise(nbytes), pages(nbytes)
            move(agent, "write", source, stored.blocks(nbytes))
            move(agent, "read", back, stored.blocks(nbytes))
            assert np.array_equal(back, source)
        assert capfd.readouterr().err.count("goes on without") == warnings
        sent = zip(front.requests, front.headers, strict=True)
        assert not any(CRC32C in headers for line, headers in sent if "partNumber" in line)
        front.recover()
        front.misbehave(damage)
        with pytest.raises(BackendError, match="stored with"):
            move(agent, "read", back, stored.blocks(KIB))


@pytest.mark.parametrize("code", ["BadDigest", "XAmzContentChecksumMismatch"])
def test_a_damaged_upload_is_sent_again_with_its_checksum(connect, front, key, code):
    front.misbehave(refuse(400, code, "The checksum differs"), times=1)
    with connect() as agent:
        move(agent, "write", noise(KIB), agent.register_object(key).blocks(KIB))
    assert [CRC32C in headers for headers in front.headers] == [True, True]
