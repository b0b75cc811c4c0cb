"""Tiny encoders with every kind of sentence-transformers file, against sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import bentobelt
from runners.classification import Classification
from runners.embedding import Embedding
from tests import tiny

TEXTS = ["the name", "of the user is", "and the assistant says: " * 20]
EXACT = bentobelt.Settings(dtype="float32", truncate=True)
PROMPTS = {"prompts": {"query": "the tool: ", "passage": "then: "}}


def save_bare(folder, template=None, kind="bert"):
    tokenizer = tiny.tokenizer(template)
    tokenizer.pad_token = "<|end|>"
    tokenizer.model_max_length = 48
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **tiny.SHAPE)
    auto_class = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    auto_class.from_config(config).save_pretrained(folder)
    return str(folder)


def save(tmp_path, *later, template=None, pooling=None, **options):
    stack = [modules.Transformer(save_bare(tmp_path / "bare", template)), modules.Pooling(48, **pooling or {}), *later]
    SentenceTransformer(modules=stack, device="cpu", **options).save(str(tmp_path / "model"), create_model_card=False)
    return tmp_path / "model"


def embed(folder, **options):
    model = bentobelt.Model("m", str(folder), "embedding")
    with bentobelt.Runner(Embedding, init={"model": model}, settings=EXACT) as runner:
        return np.array([row["embedding"] for row in runner.embed.run(TEXTS, **options)])


def expected(folder, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS, batch_size=1, **options)


CASES = {
    "truncate_dim": lambda path: save(path, modules.Normalize(), truncate_dim=16),
    "dense": lambda path: save(path, modules.Dense(48, 24), modules.Normalize()),
    "two dense": lambda path: save(
        path, modules.Dense(48, 24, False, torch.nn.Identity()), modules.Normalize(), modules.Dense(24, 8)
    ),
    "default prompt": lambda path: save(path, default_prompt_name="query", **PROMPTS),
    "prompt left out of the mean": lambda path: save(
        path, pooling={"include_prompt": False}, default_prompt_name="query", **PROMPTS
    ),
    "prompt left out of cls": lambda path: save(
        path, pooling={"pooling_mode": "cls", "include_prompt": False}, default_prompt_name="query", **PROMPTS
    ),
    "chat template": lambda path: save(path, template=tiny.CHATML, pooling={"pooling_mode": "lasttoken"}),
    "chat template and prompt": lambda path: save(path, template=tiny.CHATML, default_prompt_name="query", **PROMPTS),
    "bare encoder": save_bare,
    "bare decoder with a template": lambda path: save_bare(path, tiny.CHATML, "llama"),
}


@pytest.mark.parametrize("case", CASES)
def test_embeddings_are_those_of_sentence_transformers(tmp_path, case):
    folder = CASES[case](tmp_path)
    np.testing.assert_allclose(embed(folder), expected(folder), atol=1e-4)


def test_a_prompt_can_be_chosen_by_name(tmp_path):
    folder = save(tmp_path, **PROMPTS)
    np.testing.assert_allclose(embed(folder, prompt_name="passage"), expected(folder, prompt_name="passage"), atol=1e-4)
    with pytest.raises(bentobelt.InvalidRequest, match=r"prompts are .*passage"):
        embed(folder, prompt_name="question")


def test_a_tokenizer_needs_no_pad_token(tmp_path):
    folder = save(tmp_path)
    wanted = expected(folder)
    tokenizer = tiny.tokenizer(None)
    tokenizer.model_max_length = 48
    tokenizer.save_pretrained(folder)
    assert transformers.AutoTokenizer.from_pretrained(folder).pad_token is None
    np.testing.assert_allclose(embed(folder), wanted, atol=1e-4)


@pytest.mark.parametrize("pad_token", [None, 0])
def test_a_decoder_classifies_each_text_as_it_would_alone(tmp_path, pad_token):
    config = transformers.LlamaConfig(initializer_range=0.2, **tiny.SHAPE | {"pad_token_id": pad_token})
    network = transformers.LlamaForSequenceClassification(config).eval()
    model = bentobelt.Model("m", str(tiny.save(network, tmp_path)), "classification")
    with bentobelt.Runner(Classification, init={"model": model}, settings=EXACT) as runner:
        found = [list(row["scores"].values()) for row in runner.classify.run(TEXTS)]
    alone = [network(torch.tensor([tiny.backend().encode(text).ids])).logits.softmax(1)[0].tolist() for text in TEXTS]
    np.testing.assert_allclose(found, alone, atol=1e-4)


def test_a_module_or_an_option_that_the_runner_lacks_is_named(tmp_path):
    folder = save(tmp_path, modules.LayerNorm(48))
    with pytest.raises(bentobelt.StartupError, match="the module LayerNorm"):
        embed(folder)
    (folder / "sentence_bert_config.json").write_text(json.dumps({"tokenizer_args": {"add_eos_token": True}}))
    with pytest.raises(bentobelt.StartupError, match="tokenizer_args"):
        embed(folder)
