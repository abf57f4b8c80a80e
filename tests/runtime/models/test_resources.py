import os

import psutil
import pytest

from forkwright.runtime.models.resources import available_cores, available_memory

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.current": "100\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "9000\n",
    "sys/fs/cgroup/pod/memory.current": "3000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 2000\ninactive_file 600\nactive_file 400\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
}

# Inside a container, the process's own group is mounted as the root.
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 1000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_control_groups_set_the_limits(tmp_path, files):
    write(tmp_path, files)
    assert (available_memory(tmp_path), available_cores(tmp_path)) == (7000, 1)


def test_without_limits_the_machine_does(tmp_path):
    unlimited = {
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
    }
    root = write(tmp_path / "limitless", VERSION_1 | unlimited)
    assert available_cores(root) == available_cores(tmp_path / "no groups")
    assert available_memory(root) == pytest.approx(available_memory(tmp_path / "no groups"), rel=0.2)


@pytest.mark.parametrize(
    ("capacities", "cores"), [([414] * 4 + [1024] * 4, 4), ([280, 280, 870, 1024], 2), ([1024] * 6, 6)]
)
def test_efficiency_cores_are_not_counted(tmp_path, monkeypatch, capacities, cores):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: len(capacities))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(len(capacities)), raising=False)
    files = {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": f"{each}\n" for n, each in enumerate(capacities)}
    assert available_cores(write(tmp_path, files)) == cores
