import pytest
import torch

from bentobelt.checkpoints.source import Source
from bentobelt.checkpoints.stacks import stack_reader
from bentobelt.errors import Unsupported
from bentobelt.graph.nodes import Module
from bentobelt.loading.rounding import rounded
from bentobelt.quantized import Quantized

EXPERTS = 3


def read(weights, part, outputs, inputs):
    source = Source(weights, {name: name for name in weights})
    return stack_reader(Module(f"e.{part}", outputs, inputs, experts=EXPERTS), source)()


@pytest.mark.parametrize(("hidden", "width"), [(8, 4), (4, 4), (6, 4)], ids=["square way in", "square way out", "none"])
@pytest.mark.parametrize("form", ["apart", "apart and joined", "stacked", "transposed", "alternating"])
def test_experts_are_the_same_however_they_are_stored(form, hidden, width):
    gate, up = torch.randn(2, EXPERTS, width, hidden)
    down = torch.randn(EXPERTS, hidden, width)
    parts = {"gate_proj": gate, "up_proj": up, "down_proj": down}
    stacks = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
    if form == "alternating":
        stacks["gate_up_proj"] = torch.stack([gate, up], 2).flatten(1, 2)
    if form.startswith("apart"):
        stored = (parts if form == "apart" else stacks).items()
        weights = {f"e.{expert}.{name}.weight": stack[expert] for name, stack in stored for expert in range(EXPERTS)}
    else:
        weights = {f"e.{name}": stack if form == "stacked" else stack.mT for name, stack in stacks.items()}
    if form == "alternating":
        weights["e.gate_up_proj_bias"] = torch.zeros(EXPERTS, 2 * width)
    for name, stack in parts.items():
        assert read(weights, name, *stack.shape[1:]).equal(stack.flatten(0, 1))


def test_quantized_experts_keep_their_integers_unless_they_differ_in_format():
    matrices = rounded(list(torch.randn(EXPERTS, 4, 32)), 4)
    weights = {f"e.{expert}.up_proj.weight": matrix for expert, matrix in enumerate(matrices)}
    assert isinstance(read(weights, "up_proj", 4, 32), Quantized)
    (weights["e.1.up_proj.weight"],) = rounded([torch.randn(4, 32)], 8)
    assert read(weights, "up_proj", 4, 32).equal(torch.cat([each.dequantize() for each in weights.values()]))


def test_a_missing_expert_and_a_wrong_shape_are_named():
    with pytest.raises(Unsupported, match=r"e\.1\.up_proj\.weight"):
        read({"e.0.up_proj.weight": torch.ones(4, 8)}, "up_proj", 4, 8)
    with pytest.raises(Unsupported, match=r"no e\.down_proj of shape \[3, 4, 8\]"):
        read({"e.down_proj": torch.ones(2, 4, 8)}, "down_proj", 4, 8)
