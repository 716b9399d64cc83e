"""python delay_line.py MILLISECONDS: joins two new tun devices, `near` and `far`, by a one-way delay of that long.

It stands in for netem, which many kernels lack. Packets pass whole and unsegmented, so 1 Gbit/s costs little.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2


def open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return device


def relay(near: int, far: int, delay: float) -> None:
    flying: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0.0, flying[0][0] - time.monotonic()) if flying else None
        for device in select.select([near, far], [], [], wait)[0]:
            # A device that is down, or moving to another namespace, loses its packets.
            with suppress(OSError):
                flying.append((time.monotonic() + delay, near + far - device, os.read(device, 70_000)))
        while flying and flying[0][0] <= time.monotonic():
            with suppress(OSError):
                os.write(*flying.popleft()[1:])


ends = open_tun("near"), open_tun("far")
print("{}", flush=True)
relay(*ends, float(sys.argv[1]) / 1000)
