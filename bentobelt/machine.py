"""What this process may use: cores and memory within the quotas of its cgroups, and a folder for caches."""

import os
import re
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cores(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """Physical cores that can be kept busy. A quota is rounded down, since a throttled thread holds up the rest."""
    count = os.cpu_count() or 1
    with suppress(AttributeError, OSError):
        count = len(allowed := os.sched_getaffinity(0))
        count = len({Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus").read_text() for cpu in allowed})
    for group in _groups("cpu", cgroup, membership):
        if quota := _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            count = min(count, quota[0] // quota[1])
    return max(1, count)


def free_memory(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """Bytes that can still be allocated."""
    available = 1024 * _field(Path("/proc/meminfo"), "MemAvailable:")
    free = available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    own = 1024 * _field(Path("/proc/self/status"), "VmRSS:")
    for group in _groups("memory", cgroup, membership):
        # Other processes may share the limit. Cached files count against it too, but make way.
        used = max(own, _field(group / "memory.stat", "anon"), _field(group / "memory.stat", "total_rss"))
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            for limit in _numbers(group / name):
                free = min(free, max(0, limit - used))
    return free


def cache_folder() -> Path:
    """Where compiled kernels and probe verdicts go. All of it can be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bentobelt"


def _groups(controller: str, cgroup: Path, membership: Path) -> set[Path]:
    """The folders of this process's cgroup and of all above it, in version 2 and in version 1. Each may set a limit."""
    groups = {cgroup, cgroup / controller}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = cgroup / controller if controllers else cgroup
                own = Path(path.lstrip("/"))
                groups |= {root / each for each in (own, *own.parents)}
    return groups


def _numbers(*files: Path) -> list[int]:
    """The numbers in these files, or none if a file is missing or says that there is no limit."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number >= 0 for number in numbers) else []


def _field(file: Path, name: str) -> int:
    with suppress(OSError, IndexError):
        return int(re.findall(rf"^{name}\s+(\d+)", file.read_text(), re.MULTILINE)[0])
    return 0
