"""What this process may use: cores and memory within its container's quota, and a folder for caches."""

import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _numbers(*files: Path) -> list[int]:
    """The numbers in these files, or none if a file is missing or says that there is no limit."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number >= 0 for number in numbers) else []


def cores(cgroup: Path = CGROUP) -> int:
    """Physical cores that can be kept busy. A quota is rounded down, since a throttled thread holds up the rest."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(allowed, psutil.cpu_count(logical=False) or allowed)
    quota = _numbers(cgroup / "cpu.max") or _numbers(cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us")
    return max(1, min(count, quota[0] // quota[1])) if quota else count


def free_memory(cgroup: Path = CGROUP) -> int:
    """Bytes that can still be allocated."""
    limit = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(max(0, total - used) for total in limit)]))


def cache_folder() -> Path:
    """Where compiled kernels and probe verdicts go. All of it can be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bentobelt"
