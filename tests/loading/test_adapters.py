import pytest
import torch

from bentobelt.errors import Unsupported
from tests import tiny as models
from tests.adapting import adapted, updates
from tests.cases import sampled
from tests.loading.architectures import ARCHITECTURES
from tests.loading.checks import CHUNK, loaded

PROMPTS = (11, 32, 39, 5)


def built(name):
    return models.build(name.split("/")[0], **ARCHITECTURES[name][1])


def side_by_side(decoder, adapters):
    texts = models.texts(*(length + 4 for length in PROMPTS))
    return texts, models.chunked_logits(decoder, texts, CHUNK, PROMPTS, adapters)


def three_adapters(model, folder, heads=("lm_head",)):
    """On every layer, of the highest rank, and on a few modules with patterns."""
    all_linear = adapted(model, folder / "all", seed=1)
    few = sorted({name.rpartition(".")[2] for name in updates(folder / "all")})[:2]
    patterns = {"rank_pattern": {few[0]: 3}, "alpha_pattern": {rf".*\.1\..*{few[1]}": 2}, "use_rslora": True}
    return {
        folder / "all": all_linear,
        folder / "high": adapted(model, folder / "high", seed=2, r=128, lora_alpha=200),
        folder / "few": adapted(model, folder / "few", seed=3, target_modules=[*few, *heads], **patterns),
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", sampled(["llama", "phi3", "gpt2", "bloom", "gemma2", "granite", "qwen2", "olmo2"], 4))
def test_logits_are_pefts_in_a_step_that_adapters_and_the_base_share(name, tmp_path):
    model = built(name)
    ours = loaded(models.save(model, tmp_path / "base"))
    assert ours.path == ARCHITECTURES[name][0]
    references = three_adapters(model, tmp_path)
    adapters = [ours.decoder.adapter(updates(folder)) for folder in references]
    texts, found = side_by_side(ours.decoder, [*adapters[:2], None, adapters[2]])
    first, second, third = references.values()
    for reference, text, logits in zip([first, second, model, third], texts, found, strict=True):
        torch.testing.assert_close(logits, models.reference(reference, text), atol=3e-4, rtol=0)
    assert (found[3] - models.reference(model, texts[3])).abs().max() > 0.05


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("dtype", "tolerance"), [("int16", 0.005), ("int8", 0.08), ("int4", 0.35)])
def test_on_quantized_weights_an_answer_is_close_and_bit_equal_whatever_its_neighbours_use(dtype, tolerance, tmp_path):
    model = models.build("llama")
    decoder = loaded(models.save(model, tmp_path / "base"), dtype=dtype).decoder
    _, before = side_by_side(decoder, None)
    references = three_adapters(model, tmp_path)
    first, second, third = (decoder.adapter(updates(folder)) for folder in references)
    texts, mixed = side_by_side(decoder, [first, second, None, third])
    _, others = side_by_side(decoder, [first, first, third, third])
    (alone,) = models.chunked_logits(decoder, [texts[1]], 7, adapters=[second])
    assert all(map(torch.equal, mixed, [others[0], alone, before[2], others[3]]))
    expected = models.reference(references[tmp_path / "all"], texts[0])
    assert (mixed[0] - expected).norm() < tolerance * expected.norm()
    assert (mixed[0] - expected).norm() < (before[0] - expected).norm() / 2


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [({"intermediate_size": 80}, r"for another model: .*80"), ({"num_hidden_layers": 3}, r"layers\.2.*no such")],
)
def test_an_adapter_of_another_shape_is_refused(kind, changes, message, tmp_path):
    adapted(models.build(kind, **changes), tmp_path / "adapter")
    decoder = loaded(models.save(models.build(kind), tmp_path / "base")).decoder
    with pytest.raises(Unsupported, match=message):
        decoder.adapter(updates(tmp_path / "adapter"))


@pytest.mark.slow
def test_a_module_whose_weight_is_used_without_calling_it_is_refused(tmp_path):
    model = built("mamba")
    adapted(model, tmp_path / "adapter", target_modules=["dt_proj"])
    decoder = loaded(models.save(model, tmp_path / "base")).decoder
    with pytest.raises(Unsupported, match=r"does not pass every token through its .*dt_proj"):
        decoder.adapter(updates(tmp_path / "adapter"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["qwen3_next", "granitemoehybrid", "glm4_moe_lite", "gemma4_text"])
def test_an_adapter_on_the_dense_layers_of_experts_and_hybrids_gives_pefts_logits(name, tmp_path):
    """Several of those have their rows in another order than the checkpoint's."""
    model = built(name)
    linear = {key.rpartition(".")[2] for key, module in model.named_modules() if type(module) is torch.nn.Linear}
    taken_for_experts = {"gate_proj", "up_proj", "down_proj"} if name != "gemma4_text" else set()  # by PEFT
    dense = sorted(linear - taken_for_experts - {"kv_b_proj", "out_proj", "lm_head"})
    reference = adapted(model, tmp_path / "adapter", target_modules=dense)
    decoder = loaded(models.save(model, tmp_path / "base")).decoder
    adapter = decoder.adapter(updates(tmp_path / "adapter"))
    texts, found = side_by_side(decoder, [adapter, None, adapter, None])
    for own, text, logits in zip([reference, model] * 2, texts, found, strict=True):
        torch.testing.assert_close(logits, models.reference(own, text), atol=3e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_the_matrix_that_latent_attention_takes_apart_is_refused(tmp_path):
    model = built("deepseek_v3")
    adapted(model, tmp_path / "adapter", target_modules=["kv_b_proj"])
    with pytest.raises(Unsupported, match=r"kv_b_proj.*merge it"):
        loaded(models.save(model, tmp_path / "base")).decoder.adapter(updates(tmp_path / "adapter"))
