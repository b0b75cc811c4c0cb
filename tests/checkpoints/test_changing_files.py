"""A model that is loaded owes nothing to its files, and files that have changed are told from those that have not."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import bentobelt
from bentobelt.checkpoints import digests
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.model import find
from runners.embedding import Embedding
from tests import tiny
from tests.loading.checks import assert_matches, loaded


def is_mapped(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


def save(model, folder, name):
    tiny.save(model, folder)
    if name.endswith(".bin"):
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / name)
    return folder / name


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_an_encoder_answers_the_same_while_its_file_is_overwritten(tmp_path, name):
    file = save(transformers.BertModel(transformers.BertConfig(**tiny.SHAPE)), tmp_path, name)
    with bentobelt.Runner(Embedding, init={"model": find(str(tmp_path))}) as runner:
        before = runner.embed.run(["the name"])
        assert not is_mapped(tmp_path)
        file.write_bytes(b"")
        assert runner.embed.run(["the name"]) == before


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_no_language_model_stays_mapped_either(tmp_path, kind):
    save(tiny.build(kind, head_dim=None, num_key_value_heads=None), tmp_path, "pytorch_model.bin")
    model = loaded(tmp_path)
    assert not is_mapped(tmp_path)
    assert model.vocabulary == tiny.VOCABULARY


def test_a_digest_follows_the_content_whatever_the_size_and_time_and_is_worked_out_once(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "CLOCK_TICK_SECONDS", -1)
    file = tmp_path / "weights"
    for content in (b"old", b"new"):
        before = file.stat().st_ctime_ns if file.exists() else 0
        while not file.exists() or file.stat().st_ctime_ns == before:
            file.write_bytes(content)
            os.utime(file, (1, 1))
        assert digests.digest([file]) == f"sha256:{hashlib.sha256(content).hexdigest()}"
    monkeypatch.delattr(hashlib, "file_digest")
    assert digests.digest([file]) == f"sha256:{hashlib.sha256(b'new').hexdigest()}"


def test_a_model_whose_file_is_written_to_as_it_loads_is_refused_and_not_cached(tmp_path, monkeypatch):
    model = tiny.build("llama")
    model.lm_head.weight.normal_(generator=torch.Generator().manual_seed(os.getpid()))
    old = tiny.save(model, tmp_path / "old")
    served = shutil.copytree(old, tmp_path / "served")
    other = tiny.save(tiny.build("llama"), tmp_path / "other")
    fingerprint = Checkpoint.fingerprint

    def overwriting(checkpoint):
        found = fingerprint(checkpoint)
        shutil.copyfile(other / "model.safetensors", served / "model.safetensors")
        return found

    with monkeypatch.context() as patched:
        patched.setattr(Checkpoint, "fingerprint", overwriting)
        with pytest.raises(bentobelt.StartupError, match="changed while they were being read"):
            loaded(served)
    assert_matches(loaded(old).decoder, model)
