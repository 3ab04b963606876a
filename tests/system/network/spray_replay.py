"""Alone in a network namespace: records a WRITE's packets, and sends them to its target again."""

import os
import re
import socket
import time
import urllib.request

import numpy as np

import kvferry

ALL_PROTOCOLS = socket.htons(3)
UDP_AT = 14 + 20
KIND_AT, DATA = 13, 1
BLOCK = 1000


def dropped(reason):
    with urllib.request.urlopen("http://127.0.0.1:9090/metrics") as page:
        line = rf'dropped_packets_total{{agent_name="target".*reason="{reason}"}} (\d+)'
        found = re.search(line, page.read().decode())
    return int(found[1]) if found else 0


def expect_dropped(reason, packets, port):
    before = dropped(reason)
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for packet in packets:
            sender.sendto(packet, ("127.0.0.1", port))
    deadline = time.monotonic() + 30
    while dropped(reason) < before + len(packets):
        assert time.monotonic() < deadline, f"{reason}: {dropped(reason) - before} were counted"
        time.sleep(0.02)
    print(reason)


def recorded(tap, payload):
    """The packet that carried it, and the port that it went to."""
    while True:
        datagram = tap.recv(1 << 16)[UDP_AT:]
        if datagram.endswith(payload) and datagram[8 + KIND_AT] == DATA:
            return datagram[8:], int.from_bytes(datagram[2:4], "big")


def main():
    os.environ["NIXL_TELEMETRY_EXPORTER"] = "prometheus"
    source, pool = np.full(BLOCK, 5, np.uint8), np.zeros(BLOCK, np.uint8)
    backends = {"SPRAY": {"wire": "udp", "ip_version": "4", "mtu": "1500"}}
    with (
        kvferry.Agent("target", backends=backends, telemetry=True) as target,
        kvferry.Agent("initiator", backends=backends) as initiator,
        target.register(pool),
        initiator.register(source),
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW, ALL_PROTOCOLS) as tap,
    ):

        def write():
            remote = kvferry.Blocks([(pool.ctypes.data, BLOCK, 0)])
            with initiator.write(source, initiator.add_peer(target.metadata()), remote) as request:
                request.wait()
            assert (pool == 5).all()
            pool[:] = 0

        write()
        tap.settimeout(30)
        packet, port = recorded(tap, source.tobytes())
        expect_dropped("stray", [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(1200), packet[:9]], port)
        flipped = [
            packet[:at] + bytes([packet[at] ^ 1]) + packet[at + 1 :]
            for at in (0, 8, 13, 16, 40, 48, 60, len(packet) - 1)
        ]
        expect_dropped("damaged", [*flipped, packet[:-1], packet + b"\0"], port)
        expect_dropped("duplicate", [packet] * 3, port)
        assert not pool.any()

        initiator.remove_peer("target")
        write()
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            while not dropped("stale"):  # until the old connection has gone
                sender.sendto(packet, ("127.0.0.1", port))
                time.sleep(0.02)
        expect_dropped("stale", [packet] * 3, port)
        assert not pool.any()
        write()


if __name__ == "__main__":
    main()
