"""Whole encoders on packed texts, against transformers."""

import copy
import random

import pytest
import torch
import transformers
from torch import nn

import bentobelt
from bentobelt.loading import acceleration, backends, gpu_encoders
from tests.cases import sampled
from tests.kernels.backends import DEVICE, backend_named

WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
GROUPED = {"num_key_value_heads": 2, "head_dim": 24}
TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
KINDS = {
    "bart": {"encoder_ffn_dim": 104, "decoder_ffn_dim": 72, "decoder_layers": 2, "decoder_attention_heads": 5},
    "bert": {},
    "camembert": {},
    "distilbert": {"hidden_dim": 104},
    "roberta": {},
    "xlm-roberta": {},
    "modernbert": {"local_attention": 8, "classifier_pooling": "mean"},
    "modernbert/biases": {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "hidden_activation": "silu"},
    "gemma3_text": GROUPED | WINDOWS,
    "gemma3_text/both ways": GROUPED | WINDOWS | {"use_bidirectional_attention": True},
    "llama": GROUPED,
    "mistral/both ways": GROUPED | {"sliding_window": 6, "is_causal": False},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def built(kind, auto_class=transformers.AutoModel, **more):
    torch.manual_seed(0)
    shape = {"hidden_size": 80, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 104}
    fields = shape | TOKENS | KINDS[kind] | more
    config = transformers.AutoConfig.for_model(kind.split("/")[0], vocab_size=99, max_position_embeddings=999, **fields)
    model = auto_class.from_config(config).eval()
    for parameter in model.parameters():
        parameter.add_((0.3 if parameter.ndim == 1 else 0.1) * torch.randn_like(parameter))
    return model


def packed(model, dtype):
    holder = nn.Sequential(copy.deepcopy(model))
    assert bentobelt.accelerate(holder, dtype, whole_encoders=True).packs_batches
    return holder[0]


def texts_of(*lengths):
    return [random.Random(length).choices(range(2, 99), k=length) for length in lengths]


def padded(texts):
    tokens = nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True, padding_value=1)
    return {"input_ids": tokens, "attention_mask": (tokens != 1).long()}


@pytest.mark.parametrize("kind", KINDS)
def test_the_states_are_transformers(kind):
    model = built(kind)
    texts = [*texts_of(1, 33, 70), [5, 1, 7, 1, 1, 9]]  # a user can type the padding token
    for text, found in zip(texts, packed(model, "float32").states(texts), strict=True):
        torch.testing.assert_close(found, model(torch.tensor([text])).last_hidden_state[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bart", "bert", "distilbert", "roberta", "modernbert", "gemma3_text", "qwen3"])
def test_a_head_reads_them_as_transformers_does(kind):
    model = built(kind, transformers.AutoModelForSequenceClassification)
    model.config.eos_token_id = 0
    inputs = padded([[*text, 0] for text in texts_of(3, 40, 17)])
    if kind == "bert":
        inputs["token_type_ids"] = inputs["input_ids"] % 2
    torch.testing.assert_close(packed(model, "float32")(**inputs).logits, model(**inputs).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["auto", "int8"])
@pytest.mark.parametrize("kind", ["bart", "roberta", "modernbert", "gemma3_text/both ways", "qwen3"])
def test_a_texts_states_are_bit_equal_in_any_batch(kind, dtype):
    model = packed(built(kind), dtype)
    texts = texts_of(1, 2, 15, 32, 33, 100, 250, 300, 380, 800)
    alone = [model.states([text])[0] for text in texts]
    chance = random.Random(0)
    for _ in range(6):
        chosen = chance.choices(range(len(texts)), k=chance.randint(2, 14))
        assert all(map(torch.equal, model.states([texts[index] for index in chosen]), (alone[i] for i in chosen)))


def test_what_it_cannot_do_is_refused():
    model = packed(built("qwen3"), "auto")
    with pytest.raises(IndexError, match="vocabulary"):
        model.states([[99]])
    with pytest.raises(ValueError, match="padding on the right"):
        model(torch.tensor([[1, 5]]), torch.tensor([[0, 1]]))
    with pytest.raises(ValueError, match="output_hidden_states"):
        model(torch.tensor([[5]]), output_hidden_states=True)


def test_an_empty_text_has_zeros():
    empty, other = packed(built("qwen3"), "auto").states([[], [5]])
    assert not empty.any()
    assert other.any()


def test_a_model_that_asks_for_what_its_family_lacks_keeps_its_own_code():
    holder = nn.Sequential(built("qwen3", hidden_act="mish"))
    assert not bentobelt.accelerate(holder, whole_encoders=True).packs_batches


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the rows that pad a graph
@pytest.mark.parametrize("kind", sampled(["roberta", "modernbert", "qwen3", "bart", "gemma3_text/both ways"], 2))
def test_on_a_gpu_it_runs_its_program_in_a_graph(kind, monkeypatch):
    backend = backend_named("triton")
    monkeypatch.setattr(acceleration, "_is_on_cpu", lambda _: False)
    monkeypatch.setattr(backends, "triton_backend", lambda *_, **__: backend)
    monkeypatch.setattr(gpu_encoders, "CHECK_LENGTHS", (12, 5))
    model = built(kind).to(DEVICE)
    holder = nn.Sequential(model)
    assert bentobelt.accelerate(holder, whole_encoders=True).packs_batches
    texts = texts_of(1, 20, 7)
    with monkeypatch.context() as no_eager_pass:
        no_eager_pass.setattr(backend, "compute", None)
        found = holder[0].states(texts)
    long = texts_of(70)
    for text, own in zip(texts + long, found + holder[0].states(long), strict=True):
        expected = model(torch.tensor([text], device=DEVICE)).last_hidden_state[0]
        torch.testing.assert_close(own, expected, atol=2e-4, rtol=0)
