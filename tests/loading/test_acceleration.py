"""`accelerate`, against the same modules in float32."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import bentobelt

pytestmark = pytest.mark.usefixtures("no_gradients")

KINDS = ["bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta"]


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def encoder(kind="bert", heads=4, **more):
    torch.manual_seed(0)
    shape = {"hidden_size": 80, "num_attention_heads": heads, "num_hidden_layers": 2, "max_position_embeddings": 900}
    shape["hidden_dim" if kind == "distilbert" else "intermediate_size"] = 104
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, initializer_range=0.15, **shape, **more)
    model = transformers.AutoModel.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "relative" in name:
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def states(model, texts, **options):
    mask = nn.utils.rnn.pad_sequence([torch.ones_like(text) for text in texts], batch_first=True)
    tokens = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=model.config.pad_token_id)
    found = model(input_ids=tokens, attention_mask=mask, **options).last_hidden_state
    return [row[: len(text)] for row, text in zip(found, texts, strict=True)]


def texts_of(*lengths):
    return [torch.randint(3, 99, [length], generator=torch.Generator().manual_seed(length)) for length in lengths]


def error(found, expected):
    return float((torch.cat(found) - torch.cat(expected)).norm() / torch.cat(expected).norm())


@pytest.mark.parametrize("kind", KINDS)
def test_an_encoders_layers_are_replaced_whole_and_give_transformers_states(kind):
    model = encoder(kind)
    texts = texts_of(1, 33, 70)
    expected = states(model, texts)
    report = bentobelt.accelerate(model, "float32")
    assert report.packs_batches
    assert all("Embedding" in reason for reason in report.left.values())
    assert error(states(model, texts), expected) < 1e-5
    assert len(model(input_ids=texts[1][None], output_hidden_states=True).hidden_states) == 3


@pytest.mark.parametrize(("dtype", "bound"), [("auto", 1e-3), ("int8", 0.04)])
@pytest.mark.parametrize(
    ("kind", "heads", "attention"), [("bert", 2, "eager"), ("mpnet", 5, None), ("roberta", 1, None)]
)
def test_a_texts_states_are_bit_equal_in_any_batch(kind, heads, attention, dtype, bound):
    model = encoder(kind, heads, attn_implementation=attention)
    texts = texts_of(1, 2, 15, 16, 17, 32, 33, 100, 300, 800)
    expected = states(model, texts)
    bentobelt.accelerate(model, dtype, sample=lambda: states(model, texts[7:8]))
    alone = [states(model, [text])[0] for text in texts]
    assert error(alone, expected) < bound
    chance = random.Random(0)
    for _ in range(4):
        chosen = chance.sample(range(len(texts)), chance.randint(2, 6))
        together = states(model, [texts[index] for index in chosen])
        assert all(torch.equal(found, alone[index]) for found, index in zip(together, chosen, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_masked_positions_keep_their_states_wherever_they_are_unless_they_may_be_skipped(kind):
    model = encoder(kind)
    mask = torch.ones(4, 40, dtype=torch.long)
    mask[0, 9:] = mask[1, :35] = mask[2, 3:30:2] = 0
    inputs = {"input_ids": torch.randint(3, 99, mask.shape), "attention_mask": mask}
    expected = model(**inputs).last_hidden_state
    for skips, wanted in ((False, expected), (True, expected * mask[..., None])):
        accelerated = copy.deepcopy(model)
        bentobelt.accelerate(accelerated, "float32", skip_masked=skips)
        torch.testing.assert_close(accelerated(**inputs).last_hidden_state, wanted, atol=1e-4, rtol=0)


def test_a_text_that_is_masked_whole_attends_to_nothing():
    model = encoder()
    inputs = {"input_ids": torch.randint(3, 99, (2, 5)), "attention_mask": torch.tensor([[0] * 5, [1] * 5])}
    expected = model(**inputs).last_hidden_state
    bentobelt.accelerate(model, "float32")
    torch.testing.assert_close(model(**inputs).last_hidden_state, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", [{}, {"hidden_act": "relu"}])
def test_an_accelerated_model_is_neither_saved_without_its_weights_nor_loaded_past_them(tmp_path, config):
    model = encoder(**config)
    weights = model.state_dict()
    model.save_pretrained(tmp_path)
    saved = (tmp_path / "model.safetensors").read_bytes()
    bentobelt.accelerate(model)
    for attempt in (lambda: model.save_pretrained(tmp_path), lambda: model.load_state_dict(weights, strict=False)):
        with pytest.raises(RuntimeError, match="cannot be saved or loaded"):
            attempt()
    assert (tmp_path / "model.safetensors").read_bytes() == saved


def test_what_a_packed_layer_cannot_do_is_refused():
    model = encoder()
    bentobelt.accelerate(model)
    tokens = texts_of(4)[0][None]
    with pytest.raises(ValueError, match="differs between tokens"):
        model(input_ids=tokens, attention_mask=torch.ones(1, 1, 4, 4, dtype=torch.bool).tril())
    with pytest.raises(ValueError, match="output_attentions"):
        model(input_ids=tokens, output_attentions=True)


@pytest.mark.parametrize("config", [{"hidden_act": "relu"}, {"is_decoder": True}])
def test_a_layer_of_another_kind_keeps_its_own_code(config):
    model = encoder(**config)
    expected = states(model, texts_of(9, 20))
    report = bentobelt.accelerate(model)
    assert not report.packs_batches
    assert "encoder.layer.0.attention.self.query" in report.replaced
    assert error(states(model, texts_of(9, 20)), expected) < 1e-3


@pytest.mark.parametrize(("dtype", "bound"), [("auto", 1e-3), ("int8", 0.03)])
def test_a_users_module_is_told_what_was_left_and_serves_several_threads(dtype, bound):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    torch.manual_seed(0)
    shared = nn.Linear(64, 64)
    hooked = nn.Linear(64, 64)
    hooked.register_forward_hook(lambda _, __, out: -out)
    layers = [
        nn.Conv1d(3, 3, 1),
        nn.Linear(37, 64),
        shared,
        nn.ReLU(),
        shared,
        hooked,
        Doubling(64, 64),
        nn.Linear(64, 2),
    ]
    module = nn.Sequential(*layers)
    original = copy.deepcopy(module)
    report = bentobelt.accelerate(module, dtype)
    assert report.replaced == ("1", "2", "4", "7")
    assert list(report.left) == ["0", "5", "6"]
    assert "1 Linear (it has hooks)" in str(report)
    inputs = [torch.randn(count, 3, 37) for count in range(1, 33)]
    with ThreadPoolExecutor(4) as pool:
        found = [each.detach() for each in pool.map(module, inputs)]
    assert error(found, [original(x) for x in inputs]) < bound
    with pytest.raises(ValueError, match="dtype must be one of"):
        bentobelt.accelerate(module, "int4")


def test_vits_layers_are_replaced_whole():
    model = encoder("vit", image_size=24, patch_size=4)
    pixels = torch.randn(3, 3, 24, 24)
    expected = model(pixels).last_hidden_state
    assert bentobelt.accelerate(model, "float32").packs_batches
    torch.testing.assert_close(model(pixels).last_hidden_state, expected, atol=1e-4, rtol=0)
