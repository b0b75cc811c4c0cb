"""A model loads right, or is refused by name before its weights are fetched."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import bentobelt
from bentobelt import Settings, StartupError
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.model import checkpoint_of, find
from bentobelt.generation.catalog import find_models
from bentobelt.runtime.runner import served_model_of
from runners.embedding import Embedding
from tests import tiny as models
from tests.checkpoints.hub import MAIN, NAME, OLDER

GREEDY = {"temperature": 0, "max_tokens": 8, "progress": False}


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def tokens(model, **settings):
    with bentobelt.LLM(model, **settings) as llm:
        return llm.generate("the name", **GREEDY)[0].tokens


@pytest.mark.parametrize("status", [403, 429, 500, 503])
@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "model.safetensors", "modules.json"])
def test_only_a_404_means_that_there_is_no_such_file(hub, name, status):
    hub.statuses[name] = status
    with pytest.raises(StartupError, match=rf"cannot fetch {name} .*{status}"):
        find(NAME).pretrained(weights=True)
    del hub.statuses[name]
    assert (Checkpoint(NAME).file(name) is None) == (name == "modules.json")


@pytest.mark.parametrize("code", [None, "RepoNotFound", "RevisionNotFound"])
def test_a_404_for_the_whole_repository_is_a_failure_and_leaves_no_mark(hub, tmp_path, code):
    checkpoint = Checkpoint(NAME)
    assert checkpoint.file("config.json")
    folder = hub.folders.pop(MAIN)
    hub.error_headers = {"X-Error-Code": code} if code else {}
    with pytest.raises(StartupError, match=r"cannot fetch generation_config\.json"):
        checkpoint.file("generation_config.json")
    hub.folders[MAIN] = folder
    assert checkpoint.file("generation_config.json")
    assert not list(tmp_path.rglob(".no_exist/*/*"))


def test_a_mirrors_404_for_one_file_is_not_kept(hub):
    hub.statuses["chat_template.jinja"] = 404
    assert Checkpoint(NAME).file("chat_template.jinja") is None
    hub.statuses.clear()
    assert Checkpoint(NAME).file("chat_template.jinja")


@pytest.mark.slow
@pytest.mark.parametrize("noted", [True, False])
def test_a_model_that_was_fetched_before_starts_with_the_hub_gone(hub, noted):
    if noted:  # as the hub's own 404s are, by its library
        hub.error_headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": MAIN}
    expected = tokens(NAME)
    hub.stop()
    assert find(NAME).task == "generation"
    assert tokens(NAME) == expected


def test_a_model_that_was_fetched_in_part_does_not_start_offline(hub):
    Checkpoint(NAME).file("tokenizer.json")
    hub.stop()
    with pytest.raises(StartupError, match=r"cannot fetch modules\.json"):
        find(NAME)


@pytest.mark.slow
def test_a_revision_is_loaded_and_its_commit_is_logged(hub, tmp_path, caplog):
    older = hub.folders[OLDER] = models.save(models.build("llama", num_hidden_layers=1), tmp_path / "older")
    with caplog.at_level(logging.INFO, "bentobelt"):
        assert tokens(NAME, revision="v1") == tokens(NAME, revision=OLDER) == tokens(older) != tokens(NAME)
    assert f"{NAME} is loaded from commit {OLDER}" in caplog.text
    pinned = find(NAME, revision="v1")
    assert transformers.AutoConfig.from_pretrained(pinned.location).num_hidden_layers == 1
    with pytest.raises(StartupError, match="at v2"):
        find(NAME, revision="v2")
    with pytest.raises(StartupError, match="for a model on the hub"):
        find(str(older), revision="v1")


def test_an_extra_model_has_settings_of_its_own_and_takes_the_rest_from_the_first(hub, tiny, tmp_path):
    hub.folders[OLDER] = models.save(models.build("llama"), tmp_path / "older")
    entry = {"model": NAME, "revision": "v1", "dtype": "float16", "max_context": "32"}
    settings = Settings(model=str(tiny), dtype="float32", max_running=3, extra_models=[entry])

    class Witness(bentobelt.LanguageModel):
        @bentobelt.method
        def facts(self):
            return self.settings.dtype, self.settings.max_running, self._prompter.context

    facts = []
    for model in find_models(settings):
        with bentobelt.Runner(Witness, init={"model": model}, settings=settings) as runner:
            facts.append((*runner.facts.run(), checkpoint_of(model).commit))
    assert facts == [("float32", 3, 512, None), ("float16", 3, 32, OLDER)]
    with pytest.raises(StartupError, match="max_context is for language models, not for embedding"):
        find_models(Settings(model=str(tiny), extra_models=[entry | {"task": "embedding"}]))


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "INT2"}}, "quantized as ModelOpt .*INT2"),
        ("quantize_config.json", {"bits": 7}, "quantized as GPTQ with bits 7"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "quantized"),
        ("config.json", {"quantization_config": {"quant_method": "homemade"}}, "quantized with homemade"),
        ("config.json", {"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "quantized as AWQ .*gemv"),
        ("config.json", {"model_type": "unheard_of"}, "unheard_of"),
        ("config.json", {"model_type": "vit"}, "no causal language model of the type vit"),
        ("generation_config.json", {"temperature": "warm"}, "generation_config.json .* temperature"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_what_cannot_be_served_is_refused_before_its_weights_are_fetched(hub, name, fields, reason):
    file = hub.folders[MAIN] / name
    if fields is None:
        file.unlink()
    else:
        file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))
    with pytest.raises(StartupError, match=reason):
        bentobelt.LLM(NAME)
    if "quant" in reason or "unheard" in reason:
        with pytest.raises(StartupError, match=r"quantized|unheard_of"):
            bentobelt.Runner(Embedding, init={"model": find(NAME, "embedding")}).__enter__()
    assert "model.safetensors" not in hub.sent_whole


def test_quantized_weights_that_nothing_describes_are_refused(tmp_path):
    file = models.save(models.build("llama"), tmp_path) / "model.safetensors"
    stored = load_file(file)
    save_file({name: each.to(torch.float8_e4m3fn) if "proj" in name else each for name, each in stored.items()}, file)
    with pytest.raises(StartupError, match=r"quantized \(.*proj.weight is F8_E4M3\)"):
        bentobelt.LLM(tmp_path)


@pytest.mark.parametrize(
    ("kind", "architecture", "purpose"),
    [
        ("segformer", "SegformerForSemanticSegmentation", "semantic segmentation"),
        ("distilbert", "DistilBertForQuestionAnswering", "question answering"),
        ("dinov2", "Dinov2Model", "images"),
        ("clip", "CLIPModel", "images"),
        ("whisper", "WhisperModel", "audio"),
        ("wav2vec2", "Wav2Vec2ForSequenceClassification", "audio"),
    ],
)
def test_a_model_for_a_task_that_no_runner_has_is_named_as_such(tmp_path, kind, architecture, purpose):
    transformers.AutoConfig.for_model(kind, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=rf"a model for {purpose} \({architecture}\)"):
        find(str(tmp_path))
    assert find(str(tmp_path), "classification").task == "classification"


def test_a_text_model_with_convolutions_is_not_taken_for_one_for_audio(tmp_path):
    transformers.AutoConfig.for_model("lfm2", architectures=["Lfm2Model"], conv_dim=1024).save_pretrained(tmp_path)
    assert find(str(tmp_path)).task == "embedding"


def test_a_hub_id_may_end_in_py(hub, monkeypatch):
    monkeypatch.setattr("tests.checkpoints.hub.NAME", "example/tiny.py")
    assert find("example/tiny.py").task == "generation"


def test_keys_of_generation_config_are_applied_or_named(tmp_path, caplog):
    usual = tokens(models.save(models.build("llama"), tmp_path))
    assert "not applied" not in caplog.text
    keys = {"suppress_tokens": usual[:1], "no_repeat_ngram_size": 3, "num_beams": 1, "forced_eos_token_id": 0}
    edit(tmp_path / "generation_config.json", **keys)
    prompt = torch.tensor([models.backend().encode("the name").ids])
    expected = models.build("llama").generate(prompt, max_new_tokens=8, do_sample=False, suppress_tokens=usual[:1])
    assert tokens(tmp_path) == expected[0, prompt.shape[1] :].tolist() != usual
    assert "'forced_eos_token_id, no_repeat_ngram_size'" in caplog.text


def test_replicas_agree_on_the_least_of_their_contexts(tiny, monkeypatch):
    free = [2**30]
    monkeypatch.setattr("bentobelt.machine.free_memory", lambda: free[-1])
    monkeypatch.setattr("bentobelt.engine.loop.Engine.warm_up", lambda _: free.append(400_000))
    with bentobelt.Runner(
        bentobelt.LanguageModel, init={"model": str(tiny)}, replicas=2, balance="round_robin"
    ) as runner:
        capacities = [each.instance._engine._model.capacity.context for each in served_model_of(runner).replicas]
        assert capacities[0] > capacities[1]
        assert [runner.prompter.run().context for _ in range(2)] == [capacities[1]] * 2
