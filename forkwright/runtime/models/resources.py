"""How much of the machine this process may use. In a container that is less than the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from forkwright.kernels.cpu.host import sysctl

# For cgroup v2 and v1: the limit's file, the usage's file, and the statistics of reclaimable page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still allocate, within its cgroups' limits."""
    room = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        statistics = _words(group / "memory.stat")
        counts = dict(zip(statistics[::2], statistics[1::2], strict=False))
        for limit_file, usage_file, cache_names in _MEMORY_FILES:
            limit, usage = _numbers(group / limit_file), _numbers(group / usage_file)
            if limit and usage:
                room.append(limit[0] - usage[0] + sum(int(counts.get(name, 0)) for name in cache_names))
    return max(0, min(room))


def available_cores(root: Path = Path("/")) -> int:
    """The performance cores that this process may use. Hyperthreads only share a core's vector units."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    cores = [physical, _performance_cores(root) or physical]
    if hasattr(os, "sched_getaffinity"):
        cores.append(len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:
                cores.append(math.ceil(quota / period))
    return min(cores)


def _performance_cores(root: Path) -> int:
    """Zero if the system does not say. Every kernel would wait for an efficiency core to end its part."""
    capacities = _numbers(*root.glob("sys/devices/system/cpu/cpu[0-9]*/cpu_capacity"))
    return sysctl("hw.perflevel0.physicalcpu") or sum(2 * each > max(capacities) for each in capacities)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups, of either version, and their ancestors, whose limits bind it too."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _numbers(*paths: Path) -> list[int]:
    """The files' numbers, without "max" and -1, which both mean that there is no limit."""
    return [int(word) for path in paths for word in _words(path) if word.isdigit()]


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
