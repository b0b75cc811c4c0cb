"""Vision towers from `mmproj` files, whose tensors the `gguf` package names as llama.cpp's converter does."""

import re

import gguf
import pytest
import safetensors.torch
import torch

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.gguf.projector_files import projectors_among
from bentobelt.errors import Unsupported
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.loading.vision import TOWERS, Vision
from tests import tiny, vision
from tests.checkpoints.gguf import writer

# The text model's architecture, and the metadata that is particular to the tower.
KINDS = {
    "idefics3": (
        "llama",
        {"projector_type": "idefics3", "vision.projector.scale_factor": 2, "vision.preproc_image_size": 96},
    ),
    "gemma3": ("gemma3", {"projector_type": "gemma3", "vision.projector.scale_factor": 2}),
    "gemma4": ("gemma4", {"vision.projector_type": "gemma4v"}),
    "gemma4/small": ("gemma4", {"vision.projector_type": "gemma4v"}),
    "mistral3": ("mistral3", {"projector_type": "pixtral", "vision.spatial_merge_size": 2, "use_silu": True}),
    "qwen3_vl": ("qwen3vl", {"projector_type": "qwen3vl_merger", "vision.is_deepstack_layers": [True, True, False]}),
}
RENAMED = {  # from transformers' names to others that the `gguf` package knows, or to GGUF's own
    r"^model\.visual": "visual",
    r"^vision_tower\.(?=embeddings|encoder|post)": "vision_tower.vision_model.",
    r"^model\.vision_tower\.encoder": "vision_model.model",
    r"\.linear\.weight": ".weight",
    r"_weight$": ".weight",
    r"_table$": "_table.weight",
    r".*merger_list\.(\d)\.(linear_)?": r"v.deepstack.\1.",
    r".*merger\.norm": "v.post_ln",
    r".*merger\.linear_fc1": "mm.0",
    r".*merger\.linear_fc2": "mm.2",
}


def converted(folder):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3)
    for name, weight in safetensors.torch.load_file(folder / "model.safetensors").items():
        if re.search("language_model|text_model|lm_head", name):
            continue
        if re.search(r"transformer.*[qk]_proj", name):
            weight = weight.view(2, 2, 8, -1).transpose(1, 2).flatten(0, 2)
        elif "input_proj.weight" in name:
            weight = weight.view(-1, 4, 4, 3).permute(0, 3, 1, 2)
        elif "patch_embed.proj.weight" in name:
            yield "v.patch_embd.weight.1", weight[:, :, 1]
            weight = weight[:, :, 0]
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        endings = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
        yield names.get_name(name, endings) or name, torch.atleast_1d(weight) + ("soft_emb_norm" in name)


def write(kind, folder, name="mmproj-F32.gguf", rename=str, **changes):
    """Returns the tower as its own files give it."""
    model, processor = vision.save(kind, folder / "hf")
    config, images = model.config.vision_config, processor.image_processor
    values = {
        "projection_dim": 48,
        "embedding_length": 32,
        "feed_forward_length": 40,
        "block_count": 3,
        "patch_size": 4,
    }
    values |= {
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "image_size": getattr(config, "image_size", 20),
    }
    values |= {"image_mean": list(map(float, images.image_mean)), "image_std": list(map(float, images.image_std))}
    values = {f"vision.{key}": value for key, value in (values | changes).items()} | KINDS[kind][1]
    arrays = {rename(name): (weight.contiguous().numpy(), None) for name, weight in converted(folder / "hf")}
    writer.save(folder / name, "clip", {f"clip.{key}": value for key, value in values.items()}, arrays)
    return Checkpoint(str(folder / "hf")).vision()


def beside_it(kind, folder):
    """The text model is a Llama that is passed off as of the tower's architecture."""
    tokens = writer._vocabulary()["tokenizer.ggml.tokens"]
    marks = ["<image>", "[IMG]", "<start_of_image>", "<|image|>", "<|image_pad|>"]
    values = {
        "tokenizer.ggml.tokens": [*tokens, *marks],
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(tokens) - 3) + [3] * 5,
    }
    text = tiny.build("llama", vocab_size=len(tokens) + 5, rms_norm_eps=1e-6)
    checkpoint = Checkpoint(str(writer.write(text, folder / "Seer-1B-F32.gguf", values=values)))
    vars(checkpoint._files._index).update(architecture=KINDS[kind][0], rope_sections=[3, 2, 1, 0])
    return checkpoint


def features(files):
    from transformers import CONFIG_MAPPING

    config = CONFIG_MAPPING[files.config["model_type"]].from_dict(files.config)
    tower = TOWERS[config.model_type](config, files.preprocessing)
    encoder = Vision(tower, files).load(ReferenceBackend(torch.float32, torch.device("cpu")))
    encoder.advance(0, tower.layout(vision.picture(90, 70), 70).crops[0], share=1)
    return encoder.features[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_tower_gives_the_features_of_its_source(kind, tmp_path):
    source = write(kind, tmp_path)
    torch.testing.assert_close(features(beside_it(kind, tmp_path).vision()), features(source), atol=1e-4, rtol=0)


def test_an_early_file_has_the_names_of_its_mlps_matrices_the_other_way_round(tmp_path):
    def swapped(name):
        return name.replace("ffn_up", "ffn_?").replace("ffn_down", "ffn_up").replace("ffn_?", "ffn_down")

    source = write("idefics3", tmp_path, "mmproj-Seer-1B-f16.gguf", swapped)
    torch.testing.assert_close(features(beside_it("idefics3", tmp_path).vision()), features(source))


@pytest.mark.parametrize(
    ("kind", "name", "changes", "cause"),
    [
        ("idefics3", "mmproj-Other-1B-F32.gguf", {}, "no mmproj file of its own"),
        ("idefics3", "mmproj-F32.gguf", {"projection_dim": 64}, "another width"),
        ("gemma3", "mmproj-F32.gguf", {}, "of the type 'gemma3'"),
    ],
)
def test_another_models_tower_is_not_taken(tmp_path, kind, name, changes, cause):
    write(kind, tmp_path, name, **changes)
    with pytest.raises(Unsupported, match=cause):
        beside_it("idefics3", tmp_path).vision()


def test_the_file_of_its_own_name_and_type_comes_first():
    listed = ["mmproj-F32.gguf", "mmproj-model-f16.gguf", "Seer-1B.mmproj-f16.gguf", "mmproj-Seer-1B-Q8_0.gguf"]
    others = ["mmproj-Seer-1B-Tuned-f16.gguf", "other/mmproj-F16.gguf", "._mmproj-F16.gguf", "Seer-1B-Q8_0.gguf"]
    assert projectors_among(listed + others, "Seer-1B-Q8_0.gguf", is_shared=True) == listed[::-1]
