"""What a first start keeps in the cache."""

import logging
import os
import shutil
import subprocess
import sys

import pytest
import torch

from bentobelt import disk_cache
from bentobelt.kernels.cpu import thread_pool
from bentobelt.loading import weight_cache
from tests import tiny
from tests.loading.checks import loaded


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """But for the compiled kernels."""
    thread_pool.compiled()
    monkeypatch.setattr(disk_cache, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def start(caplog):
    def start(folder, dtype="int8"):
        """Its logits, and the lines that tell of its slow phases."""
        caplog.clear()
        with caplog.at_level(logging.INFO, "bentobelt.loading.progress"):
            decoder = loaded(folder, dtype=dtype).decoder
        phases = [record.message.split()[0] for record in caplog.records if record.name.endswith("progress")]
        return tiny.chunked_logits(decoder, tiny.texts(9), 9)[0], list(dict.fromkeys(phases))

    return start


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_a_second_start_skips_every_slow_phase_and_gives_the_same_bits(kind, cache, start, tmp_path):
    folder = tiny.save(tiny.build(kind), tmp_path / "model")
    first, phases = start(folder)
    assert phases == ["Trying", "Running", "Rounding"]
    second, phases = start(folder)
    assert phases == []
    assert second.equal(first)
    assert start(folder, "auto")[1] == ["Packing"]


@pytest.mark.parametrize("damage", ["a bit", "cut", "empty"])
def test_a_damaged_cache_is_rebuilt(damage, cache, start, tmp_path):
    folder = tiny.save(tiny.build("llama"), tmp_path / "model")
    expected, all_phases = start(folder)
    for file in cache.glob("*/*"):
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.unlink()  # it may still be mapped
        file.write_bytes({"a bit": data, "cut": data[:100], "empty": b""}[damage])
    found, phases = start(folder)
    assert phases == all_phases
    assert found.equal(expected)
    assert start(folder)[1] == []


def test_changed_weights_are_packed_again(cache, start, tmp_path):
    model = tiny.build("llama")

    def logits():
        folder = tiny.save(model, tmp_path / "model")
        for file in folder.iterdir():  # as in a reproducible image
            os.utime(file, (1, 1))
        return start(folder, "float32")[0]

    before = logits()
    model.lm_head.weight *= 2
    after = logits()
    torch.testing.assert_close(after, 2 * before)


def test_a_full_disk_costs_only_the_next_start(cache, start, tmp_path, monkeypatch, caplog):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    folder = tiny.save(tiny.build("llama"), tmp_path / "model")
    start(folder)
    assert "packed weights are not cached" in caplog.text
    assert start(folder)[1] == ["Running", "Rounding"]


def test_the_least_recently_used_weights_make_way(cache, start, tmp_path, monkeypatch):
    model = tiny.build("llama")
    folders = []
    for name in "abc":
        model.lm_head.weight *= 2
        folders.append(tiny.save(model, tmp_path / name))
    start(folders[0], "auto")
    (file,) = cache.glob("weights/*")
    monkeypatch.setattr(weight_cache, "MAX_BYTES", 2.5 * file.stat().st_size)
    assert [start(folders[index], "auto")[1] for index in (1, 0, 2, 0, 1)] == [
        ["Packing"],
        [],
        ["Packing"],
        [],
        ["Packing"],
    ]


def test_a_model_over_the_caches_limit_and_the_others_leave_each_other_be(cache, start, tmp_path, monkeypatch):
    small, other = (tiny.save(tiny.build("llama", rms_norm_eps=eps), tmp_path / str(eps)) for eps in (1e-5, 1e-6))
    large = tiny.save(tiny.build("llama", num_hidden_layers=16), tmp_path / "large")
    start(small, "auto")
    (file,) = cache.glob("weights/*")
    monkeypatch.setattr(weight_cache, "MAX_BYTES", 2.5 * file.stat().st_size)
    assert ["Packing" in start(each, "auto")[1] for each in (large, other, small, large)] == [True, True, False, False]
    assert max(each.stat().st_size for each in cache.glob("weights/*")) > weight_cache.MAX_BYTES


@pytest.mark.slow
def test_a_second_start_on_the_tuned_path_imports_none_of_transformers_models(tiny):
    program = f"""
import sys, bentobelt
with bentobelt.LLM({str(tiny)!r}) as llm:
    llm.chat([{{"role": "user", "content": "hi"}}], max_tokens=1)
print("transformers.modeling_utils" in sys.modules)
"""
    printed = [subprocess.check_output([sys.executable, "-c", program], text=True) for _ in range(2)]
    assert printed[1] == "False\n"
