"""Sends what is no packet of SPRAY's: stranger.py INTERFACE ADDRESS PORT."""

import errno
import ipaddress
import random
import socket
import struct
import sys

FRAMES = 3000
DATA = bytes(12) + b"\xb7\x01\0\0"


def frames(address, port):
    """The XDP program takes them, or nearly does. Their lengths lie, and some are cut short."""
    draw = random.Random(1)
    for _ in range(FRAMES):
        body = DATA * draw.randrange(3) + DATA[:13] + draw.randbytes(draw.choice([3, 50, 8000]))
        length = draw.choice([8 + len(body), draw.randrange(32), draw.randrange(1 << 16)])
        udp = struct.pack("!4H", 1, port, length, 0)
        if address.version == 4:
            ip = struct.pack("!HBxH4xBB6x", 0x0800, 0x45, 28 + len(body), 64, 17)
        else:
            ip = struct.pack("!HB3xHBB16x", 0x86DD, 0x60, 8 + len(body), 17, 64)
        frame = b"\xff" * 6 + b"\2" * 6 + ip + address.packed + udp + body
        yield frame[: draw.choice([None, None, draw.randrange(14, 100)])]


if __name__ == "__main__":
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as link:
        link.bind((sys.argv[1], 0))
        for frame in frames(ipaddress.ip_address(sys.argv[2]), int(sys.argv[3])):
            try:
                link.send(frame)
            except OSError as error:
                if error.errno != errno.ENOBUFS:  # the cable was full
                    raise
