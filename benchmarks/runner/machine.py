"""What the machine is, and what this process uses of it."""

import os
import platform
import re
import time
from pathlib import Path

SETTLE_S = 0.5
IDLE_S = 3.0


def describe() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} CPUs of {model[1] if model else platform.machine()}, "
        f"{gib:.0f} GiB, Linux {platform.release()}, load average {os.getloadavg()[0]:.1f}"
    )


def resident_bytes() -> int:
    """All resident pages, shared ones and library code included."""
    for line in Path("/proc/self/smaps_rollup").read_text().splitlines():
        if line.startswith("Rss:"):
            return int(line.split()[1]) * 1024
    raise RuntimeError("/proc/self/smaps_rollup has no Rss line")


def idle_share() -> float:
    """The share of a core that all threads use while this one sleeps."""
    time.sleep(SETTLE_S)
    cpu, start = time.process_time(), time.monotonic()
    time.sleep(IDLE_S)
    return (time.process_time() - cpu) / (time.monotonic() - start)
