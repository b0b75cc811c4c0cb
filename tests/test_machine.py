from types import SimpleNamespace

import pytest

from bentobelt import machine

GIB = 2**30


def limited(tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    return tmp_path, tmp_path / "membership"


@pytest.mark.parametrize(
    ("membership", "files", "is_limited"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, True),
        ("0::/", {"cpu.max": "max 100000"}, False),
        ("0::/a/b", {"a/b/cpu.max": "100000 100000"}, True),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "9900000 100000"}, True),
        ("0::/a/b", {"a/c/cpu.max": "100000 100000"}, False),
        ("4:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, True),
        ("4:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": 50000, "cpu/a/cpu.cfs_period_us": 100000}, True),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, False),
    ],
)
def test_the_cpu_quota_of_its_cgroup_or_of_any_above_it_limits_the_threads(tmp_path, membership, files, is_limited):
    unlimited = machine.cores(tmp_path)
    assert machine.cores(*limited(tmp_path, membership, files)) == (1 if is_limited else unlimited)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/memory.max": 65 * GIB, "a/memory.stat": f"file 9\nanon {64 * GIB}", "a/b/memory.max": "max"}),
        ("7:memory:/a", {"memory/a/memory.limit_in_bytes": 65 * GIB, "memory/a/memory.stat": f"total_rss {64 * GIB}"}),
    ],
)
def test_free_memory_is_what_the_tightest_cgroup_has_left(tmp_path, membership, files, monkeypatch):
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=GIB, shared=GIB // 4))
    assert machine.free_memory(*limited(tmp_path, membership, files)) == GIB * 3 // 4, "mapped weights must stay"
