import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bentobelt
from benchmarks.servers import ROOT
from bentobelt.checkpoints.model import Model, find
from bentobelt.errors import StartupError
from bentobelt.kernels.cpu import isa
from bentobelt.models import devices, probe, tuned
from bentobelt.models.loading import LoadOptions, load
from tests import names
from tests import tiny as models
from tests.models.architectures import ARCHITECTURES

CHUNK = 16
PROMPTS = CHUNK - 5, 2 * CHUNK, 2 * CHUNK + 7  # shorter than a chunk, a multiple of it, and with a remainder


def loaded(folder, **options):
    return load(str(folder), LoadOptions(**{"dtype": "float32", "cache_tokens": 1024, "threads": 2} | options))


def assert_matches(decoder, model):
    texts = models.texts(*(length + 6 for length in PROMPTS))
    expected = [models.reference(model, text) for text in texts]
    alone = [
        models.chunked_logits(decoder, [text], CHUNK, [length])[0] for text, length in zip(texts, PROMPTS, strict=True)
    ]
    torch.testing.assert_close(alone, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(models.chunked_logits(decoder, texts, CHUNK, PROMPTS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches_transformers_alone_and_in_a_mixed_batch(name, tmp_path):
    path, changes = ARCHITECTURES[name]
    model = models.build(name.partition("/")[0], **changes)
    ours = loaded(models.save(model, tmp_path))
    assert ours.path == path
    assert_matches(ours.decoder, model)


def test_the_manual_lists_each_architecture_with_its_path():
    rows = re.findall(r"^\| (tuned|paged|plain) \| (`.*)\|$", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    listed = {(name, path) for path, row in rows for name in re.findall(r"`(\w+)`", row)}
    assert listed >= {(name, path) for name, (path, _) in ARCHITECTURES.items() if "/" not in name}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_sharded_files_of_any_dtype_load(tmp_path, dtype):
    model = models.build("qwen2").to(dtype)
    models.save(model, tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(loaded(tmp_path).decoder, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))


def test_weights_in_pytorch_format_load_unrounded_whatever_dtype_their_config_names(tmp_path):
    model = models.build("llama")
    (models.save(model, tmp_path) / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    type(model.config)(**model.config.to_dict() | {"dtype": "bfloat16"}).save_pretrained(tmp_path)
    assert_matches(loaded(tmp_path).decoder, model)


def test_longrope_is_served_as_far_as_its_frequencies_hold(tmp_path):
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.5] * 6,
        "long_factor": [4.0] * 6,
        "original_max_position_embeddings": 64,
    }
    model = models.build("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    ours = loaded(models.save(model, tmp_path))
    assert ours.capacity.context == 64
    assert_matches(ours.decoder, model)


def test_the_probe_notices_a_tuned_path_that_is_subtly_wrong(tmp_path, monkeypatch):
    model = models.build("llama", **ARCHITECTURES["llama/llama3"][1])
    unscaled = tuned.rotary_table(models.build("llama", rope_parameters={"rope_theta": 100.0}).config, 128)
    monkeypatch.setattr(tuned, "rotary_table", lambda *_: unscaled)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert loaded(models.save(model, tmp_path)).path == "paged"
    monkeypatch.setattr(probe, "_try_paths", None)
    assert loaded(tmp_path).path == "paged", "the verdict is cached"


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, past_key_values=None, use_cache=None):
        output = super().forward(input_ids, past_key_values=past_key_values, use_cache=use_cache)
        output.logits = -output.logits
        return output
"""


def test_remote_code_is_opt_in_and_matches_transformers(tmp_path):
    (models.save(models.build("llama"), tmp_path) / "own.py").write_text(REMOTE_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | own))
    with pytest.raises(StartupError, match="BENTOBELT_TRUST_REMOTE_CODE"):
        loaded(tmp_path)
    ours = loaded(tmp_path, trust_remote_code=True)
    assert ours.path == "plain"
    assert_matches(ours.decoder, AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True))


def test_a_model_that_is_not_causal_is_refused_with_the_reason(tmp_path):
    with pytest.raises(StartupError, match="does not behave as a causal"):
        loaded(models.save(models.build("bert"), tmp_path))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [("cut", "cannot serve"), ("gone", "cannot serve"), ("wider", "of shape"), ("no tokenizer", "tokenizer")],
)
def test_damaged_files_give_one_line(tmp_path, damage, reason):
    weights = models.save(models.build("llama"), tmp_path) / "model.safetensors"
    if damage == "cut":
        weights.write_bytes(weights.read_bytes()[:5000])
    elif damage == "wider":
        models.build("llama", intermediate_size=80).config.save_pretrained(tmp_path)
    else:
        for file in [weights] if damage == "gone" else tmp_path.glob("tokenizer*"):
            file.unlink()
    with pytest.raises(StartupError, match=reason) as caught:
        bentobelt.LLM(tmp_path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (names.SMOLLM, "generation"),
        (names.EMBEDDER, "embedding"),
        (names.RERANKER, "reranking"),
        (names.CLASSIFIER, "classification"),
        (names.FLAN, "seq2seq"),
        ("distilbert/distilgpt2", "generation"),
    ],
)
def test_the_kind_of_a_model_is_told_from_its_files(model, task):
    assert find(model) == Model(model, model, task)


@pytest.mark.parametrize("name", [names.SMOLLM, "distilbert/distilgpt2"])
def test_a_real_models_greedy_text_matches_transformers(name):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    story = tokenizer.encode(
        "The lighthouse keeper counted the ships as they passed, and wrote their names in a book. " * 4
    )
    prompts = [story[:length] for length in (11, 40, 47)]
    expected = [
        model.generate(torch.tensor([each]), max_new_tokens=12, do_sample=False)[0, len(each) :].tolist()
        for each in prompts
    ]
    with bentobelt.LLM(name, dtype="float32", max_running=4, step_tokens=20) as llm:
        alone = [llm.generate([prompt], max_tokens=12, temperature=0, cache_salt=str(prompt))[0] for prompt in prompts]
        together = llm.generate(prompts, max_tokens=12, temperature=0)
    assert [each.tokens for each in alone] == [each.tokens for each in together] == expected
    assert [each.text for each in together] == tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_int16_is_refused_off_the_tuned_path(tmp_path):
    with pytest.raises(StartupError, match=r"int16 is for the tuned path.*not the paged path"):
        loaded(models.save(models.build("gpt2"), tmp_path), dtype="int16")


def test_the_default_dtype_errs_less_than_transformers_bfloat16():
    text = AutoTokenizer.from_pretrained(names.SMOLLM).encode(
        "A river runs to the sea, and the sea is never full. " * 4
    )
    exact, rounded = (
        models.reference(AutoModelForCausalLM.from_pretrained(names.SMOLLM, dtype=each), text)
        for each in (torch.float32, torch.bfloat16)
    )
    for dtype, share in (("auto", 1), ("int16", 0.1)):
        (ours,) = models.chunked_logits(loaded(names.SMOLLM, dtype=dtype).decoder, [text], CHUNK, [40])
        assert (ours - exact).abs().max() <= share * (rounded - exact).abs().max()


def test_a_probe_that_failed_by_chance_is_tried_again_and_other_hardware_has_its_own_verdict(tmp_path, monkeypatch):
    def no_threads(*_):
        raise RuntimeError("can't start new thread")

    folder = models.save(models.build("llama"), tmp_path / "model")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with monkeypatch.context() as failing:
        failing.setattr(devices, "tuned_kernels", no_threads)
        assert loaded(folder).path == "paged"
    assert loaded(folder).path == "tuned"
    monkeypatch.setattr(isa, "FEATURES", isa.FEATURES | {"one more"})
    assert loaded(folder).path == "tuned"
    assert len(list(tmp_path.rglob("verdicts/*"))) == 2


@pytest.mark.parametrize(("stated", "expected"), [(64, 256), (256, 256), (300, 300)])
def test_yarn_gives_its_factor_times_the_original_context(tmp_path, stated, expected):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
    model = models.build("qwen2", rope_parameters=rope, max_position_embeddings=stated)
    ours, (text,) = loaded(models.save(model, tmp_path)), models.texts(256)
    assert ours.capacity.context == expected
    (logits,) = models.chunked_logits(ours.decoder, [text], 64)
    torch.testing.assert_close(logits, models.reference(model, text), atol=1e-4, rtol=0)
