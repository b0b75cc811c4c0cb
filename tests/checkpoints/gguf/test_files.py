"""Finding a GGUF model, and refusing one that cannot be served."""

import random
import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import bentobelt
from bentobelt import StartupError
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.model import checkpoint_of, find
from bentobelt.cli import new_project, project
from tests import tiny
from tests.checkpoints.gguf import writer
from tests.checkpoints.hub import MAIN, NAME

CHAT = [{"role": "user", "content": "the name"}]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return writer.write(writer.build(), tmp_path_factory.mktemp("gguf") / "tiny.Q8_0.gguf", [Type.Q8_0])


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answer(model, **settings):
    with bentobelt.LLM(model, **settings) as llm:
        return llm.chat(CHAT, temperature=0, max_tokens=8, progress=False)[0].tokens


def refusal(model):
    with pytest.raises(StartupError) as caught:
        bentobelt.LLM(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_file_needs_no_other_and_answers_as_its_folder_does(tmp_path):
    model = writer.build()
    file = writer.write(model, tmp_path / "alone.gguf", [Type.Q4_0])
    assert answer(file, dtype="float32") == answer(tiny.save(model, tmp_path / "folder"))


def test_a_split_model_is_named_by_any_of_its_files_or_by_its_type(file, tmp_path):
    writer.write(writer.build(), tmp_path / "tiny-Q8_0.gguf", [Type.Q8_0], split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    assert answer(parts[1].name) == answer(f"{tmp_path}:q8_0") == answer(file)
    assert "add one of these after a colon: Q8_0" in refusal(tmp_path)
    assert "The choices there are Q8_0" in refusal(f"{tmp_path}:Q4_K_M")
    parts[2].unlink()
    assert "00003-of-00003.gguf' is missing" in refusal(parts[0])


@pytest.mark.parametrize("lists", [True, False])
def test_a_type_on_the_hub_is_fetched_alone_and_then_starts_offline(hub, file, tmp_path, lists):
    hub.lists = lists
    folder = hub.folders[MAIN] = tmp_path / "published"
    folder.mkdir()
    for name in ("tiny-Q8_0.gguf", "tiny-Q4_0.gguf", "mmproj-tiny-Q8_0.gguf"):
        shutil.copy(file, folder / name)
    expected = answer(file)
    assert answer(f"{NAME}:Q8_0") == expected
    assert hub.sent_whole == ["tiny-Q8_0.gguf"]
    assert ("Q4_0, Q8_0" in refusal(NAME)) == lists
    hub.stop()
    assert answer(f"{NAME}:Q8_0") == expected


@pytest.mark.parametrize("is_listing_kept", [True, False])
def test_a_cached_file_of_a_like_name_does_not_stand_in_for_the_one_asked_for(
    hub, file, tmp_path, monkeypatch, is_listing_kept
):
    hub.lists = True
    folder = hub.folders[MAIN] = tmp_path / "published"
    folder.mkdir()
    for name in ("tiny-UD-Q4_K_M.gguf", "tiny-Q4_K_M.gguf", "tiny-UD-Q8_0.gguf"):
        shutil.copy(file, folder / name)

    def fetched(choice):
        return Checkpoint(f"{NAME}:{choice}").fetch_weights()[0].name

    assert fetched("UD-Q4_K_M") == "tiny-UD-Q4_K_M.gguf"
    if not is_listing_kept:
        monkeypatch.setattr("bentobelt.disk_cache.cache_folder", lambda: tmp_path / "empty")
    assert (fetched("Q4_K_M"), fetched("Q8_0")) == ("tiny-Q4_K_M.gguf", "tiny-UD-Q8_0.gguf")
    hub.stop()
    assert fetched("Q8_0") == "tiny-UD-Q8_0.gguf"


def test_a_file_on_the_hub_that_cannot_fit_is_refused_by_its_header(hub, tmp_path, monkeypatch):
    folder = hub.folders[MAIN] = tmp_path / "published"
    folder.mkdir()
    writer.write(writer.build(), folder / "tiny-F32.gguf")
    monkeypatch.setattr("bentobelt.machine.free_memory", lambda: 200_000)
    assert "with --dtype int8" in refusal(f"{NAME}:F32")
    assert hub.sent_whole == []


@pytest.mark.parametrize("where", ["disk", "hub"])
def test_a_project_gets_a_copy_of_its_file(hub, file, tmp_path, monkeypatch, where):
    monkeypatch.setattr("os.environ", dict(project.os.environ))
    hub.folders[MAIN] = file.parent
    new_project.init(tmp_path / "project", str(file) if where == "disk" else f"{NAME}:Q8_0", None, carry=True)
    hub.stop()
    monkeypatch.setattr("os.environ", {})
    monkeypatch.chdir(tmp_path / "project")
    copied = checkpoint_of(find(bentobelt.Settings().model)).path
    assert copied.is_relative_to(tmp_path / "project/models")
    assert copied.read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:3000], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: data + bytes(100), "its tensors end at"),
        (lambda data: data[:8] + bytes([255] * 8) + data[16:], "claims 18446744073709551615 tensors"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "a web page"),
    ],
)
def test_a_damaged_file_gets_one_line(file, tmp_path, damage, reason):
    (tmp_path / "damaged.gguf").write_bytes(damage(file.read_bytes()))
    assert reason in refusal("damaged.gguf")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"values": {"general.architecture": "rwkv7"}}, "its architecture is 'rwkv7'"),
        ({"values": {"llama.feed_forward_length": 128}}, "is [96, 64], and its metadata makes it [128, 64]"),
        ({"values": {"llama.block_count": 3}}, "lacks the tensor blk.2"),
        ({"values": {"llama.attention.clamp_kqv": 8.0}}, "clamp_kqv"),
        ({"values": {"tokenizer.ggml.pre": "homemade"}}, "its pre-tokenizer is 'homemade'"),
        ({"values": {"general.type": "adapter"}}, "an adapter"),
        ({"tensors": {"blk.0.extra.weight": np.ones(4, np.float32)}}, "blk.0.extra.weight"),
        ({"tensors": {"rope_freqs.weight": np.ones(8, np.int32)}}, "of the type I32"),
    ],
)
def test_what_a_file_lies_about_or_we_lack_is_named(tmp_path, changes, reason):
    assert reason in refusal(writer.write(writer.build(), tmp_path / "odd.gguf", **changes))


def test_any_byte_of_a_header_may_be_wrong(file, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    data = file.read_bytes()
    header_bytes = data.rindex(b"output.weight") + 50
    chance = random.Random(0)
    refused = 0
    for trial in range(150):
        damaged = bytearray(data)
        damaged[chance.randrange(header_bytes)] ^= 1 << chance.randrange(8)
        (tmp_path / f"{trial}.gguf").write_bytes(damaged)
        try:
            with Checkpoint(f"{trial}.gguf").open_weights() as weights:
                assert weights.get("model.layers.1.mlp.down_proj.weight").shape == (64, 96)
        except StartupError:
            refused += 1
    assert refused > 50


def test_what_was_made_of_a_header_is_made_again_if_it_is_damaged(file):
    config = Checkpoint(str(file)).file("config.json")
    expected = config.read_text()
    config.write_text(expected.replace("64", "32"))
    assert Checkpoint(str(file)).file("config.json").read_text() == expected
