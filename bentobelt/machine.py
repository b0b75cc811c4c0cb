"""What this process may use: cores and memory within the quotas of its cgroups."""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

OBJECTS_BETWEEN_COLLECTIONS = 100_000
CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# Options of glibc's mallopt, and the values to which it raises them by itself, until one is set
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
USUAL_TRIM_THRESHOLD = 64 << 20
USUAL_MMAP_THRESHOLD = 32 << 20

# Held to capture a CUDA graph, and to wait for a whole GPU, which would spoil another thread's capture.
gpu_lock = threading.RLock()


def cores(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """Physical cores that can be kept busy. A quota is rounded down, since a throttled thread holds up the rest."""
    count = _physical_cores()
    for group in _groups("cpu", cgroup, membership):
        version_2 = _numbers(group / "cpu.max")
        version_1 = _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if version_2 or version_1:
            quota, period = version_2 or version_1
            count = min(count, quota // period)
    return max(1, count)


def free_memory(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """Bytes that can still be allocated. Cached files make way, but those that this process has mapped must stay."""
    import psutil  # here, so that the engine runs on a GPU without it

    own = psutil.Process().memory_info()
    mapped = getattr(own, "shared", 0)  # only Linux tells
    free = max(0, psutil.virtual_memory().available - mapped)
    for group in _groups("memory", cgroup, membership):
        used = max(own.rss, _anonymous_bytes(group) + mapped)  # other processes may share the limit
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            for limit in _numbers(group / name):
                free = min(free, max(0, limit - used))
    return free


def free_on(device: str) -> int:
    """As `free_memory`, for "cpu" or a GPU."""
    if device == "cpu":
        return free_memory()
    import torch

    empty_gpu_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return free


def total_on_gpu(device: str) -> int:
    import torch

    return int(torch.cuda.get_device_properties(device).total_memory)


def empty_gpu_cache() -> None:
    if torch := sys.modules.get("torch"):
        with gpu_lock:
            torch.cuda.empty_cache()


def used_on(device: str) -> int:
    """The bytes that this process holds there."""
    if device == "cpu":
        import psutil

        return_freed_memory()
        return psutil.Process().memory_info().rss
    import torch

    return torch.cuda.memory_allocated(device)


def in_words(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 999.5e6 else f"{size / 1e6:.3g} MB"


def return_freed_memory() -> None:
    """glibc keeps what was freed among blocks that are still in use, unless it is asked."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def shrinking_heaps() -> Iterator[None]:
    """A thread's heap keeps up to 64 MB at its end. `return_freed_memory` cannot reach that, but a free here does."""
    _set_allocator(M_MMAP_THRESHOLD, USUAL_MMAP_THRESHOLD)
    _set_allocator(M_TRIM_THRESHOLD, 0)
    try:
        yield
    finally:
        _set_allocator(M_TRIM_THRESHOLD, USUAL_TRIM_THRESHOLD)


def _set_allocator(option: int, value: int) -> None:
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """For large imports. They make next to no garbage, and looking for it would take a quarter of their time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def shorten_openmp_waits() -> None:
    """After each operation, torch's threads would spin for a millisecond on the cores that our kernels then need.

    It counts in processes that have yet to import torch.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def child_environment() -> dict[str, str]:
    """For a Python process that is to import what this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def _physical_cores() -> int:
    """Among the CPUs that this process may run on. Hyperthreads of one core count once."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    try:
        siblings = {Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus").read_text() for cpu in allowed}
    except OSError:
        return len(allowed)
    return len(siblings)


def _groups(controller: str, cgroup: Path, membership: Path) -> set[Path]:
    """The folders of this process's cgroup and of all above it, in version 2 and in version 1. Each may set a limit."""
    groups = {cgroup, cgroup / controller}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # version 2
                root = cgroup
            elif controller in controllers.split(","):
                root = cgroup / controller
            else:
                continue
            own = Path(path.lstrip("/"))
            groups.add(root / own)
            groups.update(root / parent for parent in own.parents)
    return groups


def _numbers(*files: Path) -> list[int]:
    """The numbers in these files, or none if a file is missing or says that there is no limit."""
    numbers: list[int] = []
    try:
        for file in files:
            numbers += [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):  # version 2 says "max"
        return []
    if any(number < 0 for number in numbers):  # and version 1 says -1
        return []
    return numbers


def _anonymous_bytes(group: Path) -> int:
    """What the processes of a cgroup hold, apart from cached files."""
    with suppress(OSError):
        for line in (group / "memory.stat").read_text().splitlines():
            name, _, value = line.partition(" ")
            if name in ("anon", "total_rss"):  # in version 2, and in version 1
                return int(value)
    return 0
