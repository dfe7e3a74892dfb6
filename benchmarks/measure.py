"""Time a process."""

from __future__ import annotations

import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def clean_environment() -> dict[str, str]:
    """Without this machine's pip, uv, proxy and provisioner settings."""
    skipped = ("PIP_", "UV_", "PROVISION_", "LIBTORCH_", "PYTHON")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(skipped) and not name.lower().endswith("_proxy")
    }
    return kept | {"PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}


def measure(command: Sequence[object], environment: Mapping[str, str]) -> Cost:
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    # A child starts with its parent's peak, so a smaller one cannot be told.
    (own_peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    is_known = usage.ru_maxrss > int(own_peak)
    megabytes = usage.ru_maxrss * 1024 / 1e6 if is_known else math.nan
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes)


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


if __name__ == "__main__":
    print("{:.1f} s wall, {:.1f} s CPU, {:.0f} MB".format(*measure(sys.argv[1:], clean_environment())))
