"""What this process may use: cores and memory within its container's quota, and a folder for caches."""

import os
import re
from contextlib import suppress
from pathlib import Path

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
    count = os.cpu_count() or 1
    with suppress(AttributeError, OSError):
        count = len(allowed := os.sched_getaffinity(0))
        count = len({Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus").read_text() for cpu in allowed})
    quota = _numbers(cgroup / "cpu.max") or _numbers(cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us")
    return max(1, min(count, quota[0] // quota[1])) if quota else count


def free_memory(cgroup: Path = CGROUP) -> int:
    """Bytes that can still be allocated."""
    limit = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    free = _kilobytes("meminfo", "MemAvailable") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2048
    return min([1024 * free, *(max(0, total - 1024 * _kilobytes("self/status", "VmRSS")) for total in limit)])


def _kilobytes(file: str, name: str) -> int:
    with suppress(OSError, IndexError):
        return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc", file).read_text())[0])
    return 0


def cache_folder() -> Path:
    """Where compiled kernels and probe verdicts go. All of it can be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bentobelt"
