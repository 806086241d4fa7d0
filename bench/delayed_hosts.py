"""Runs a command as one rank on each of several test hosts, whose links have a delay. Needs root and iproute2.

The hosts are network namespaces with no way out. This process carries their packets, as many kernels lack netem.
"""

import argparse
import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence

NETWORK = "10.78.0."
MTU = 65000  # Large, so that carrying packets takes little of the CPU that the ranks share.
TUNSETIFF = 0x400454CA
IFF_TUN_WITHOUT_HEADER = 0x1001
LAST_BYTE_OF_DESTINATION = 19


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def host(index: int) -> Iterator[tuple[str, int]]:
    """Yields its namespace, and the descriptor at the far end of its link."""
    name = f"hd{os.getpid()}-{index}"
    with contextlib.ExitStack() as undo:
        ip(f"netns add {name}")
        undo.callback(ip, f"netns delete {name}")
        link = os.open("/dev/net/tun", os.O_RDWR)
        undo.callback(os.close, link)
        fcntl.ioctl(link, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN_WITHOUT_HEADER))
        ip(f"link set {name} netns {name} name eth0")
        ip(f"-n {name} address add {NETWORK}{index + 1}/24 dev eth0")
        ip(f"-n {name} link set eth0 mtu {MTU} up")
        ip(f"-n {name} link set lo up")
        yield name, link


def carry_packets(links: Sequence[int], delay: float, ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    """Returns a rank's status once it has failed, or 0 once all have finished."""
    os.nice(-20)  # Or the ranks, which fill the cores, would add to the delay.
    in_flight: deque[tuple[float, bytes]] = deque()
    next_look = 0.0
    while True:
        wait = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else 0.1
        for link in select.select(links, [], [], wait)[0]:
            in_flight.append((time.monotonic() + delay, os.read(link, MTU)))
        while in_flight and in_flight[0][0] <= time.monotonic():
            packet = in_flight.popleft()[1]
            if packet[0] >> 4 == 4 and 1 <= packet[LAST_BYTE_OF_DESTINATION] <= len(links):
                os.write(links[packet[LAST_BYTE_OF_DESTINATION] - 1], packet)
        if time.monotonic() >= next_look:
            next_look = time.monotonic() + 0.1
            statuses = [rank.poll() for rank in ranks]
            if any(statuses) or None not in statuses:
                return next((status for status in statuses if status), 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, required=True)
    parser.add_argument("--delay", type=float, required=True, help="milliseconds, one way")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    with contextlib.ExitStack() as undo:
        names, links = zip(*(undo.enter_context(host(index)) for index in range(args.hosts)), strict=True)
        ranks = []
        for index, name in enumerate(names):
            variables = {
                "RANK": index,
                "NODE_RANK": index,
                "LOCAL_RANK": 0,
                "WORLD_SIZE": args.hosts,
                "MASTER_ADDR": NETWORK + "1",
                "MASTER_PORT": 29400,
                "GLOO_SOCKET_IFNAME": "eth0",
                "OMP_NUM_THREADS": 1,
            }
            environment = os.environ | {key: str(value) for key, value in variables.items()}
            ranks.append(
                undo.enter_context(subprocess.Popen(["ip", "netns", "exec", name, *args.command], env=environment))
            )
            undo.callback(ranks[-1].kill)
        return carry_packets(links, args.delay / 1000, ranks)


if __name__ == "__main__":
    sys.exit(main())
