import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from bentobelt.checkpoints.source import Source
from bentobelt.hf.replacements.linear import PackedLinear
from bentobelt.hf.replacements.packing import Packing
from bentobelt.kernels.reference.products import TorchProducts

CPU = torch.device("cpu")


class CountedProducts(TorchProducts):
    def __init__(self):
        super().__init__(torch.float32, CPU)
        self.products = 0
        self.rows_looked_up = 0

    def make(self, stored):
        return self.matrix(*[part.clone() for part in stored.read()], bias=stored.bias, gate=stored.gate)

    def multiply(self, x, matrix):
        self.products += 1
        return super().multiply(x, matrix)

    def lookup(self, tokens, table):
        self.rows_looked_up += len(tokens)
        return super().lookup(tokens, table)


def packed(**modules):
    """The modules as they were, the same with replacements, and the products of those."""
    original = nn.ModuleDict(modules).requires_grad_(False)
    ours = copy.deepcopy(original)
    weights = original.state_dict()
    products = CountedProducts()
    tables = [module for module in ours.modules() if isinstance(module, nn.Embedding)]
    source = Source(weights, {name: name for name in weights})
    Packing(source, products, products.make, CPU).replace_modules(ours, tables, kept=())
    return original, ours, products


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 3)])
def test_stand_ins_multiply_on_the_kernels_whatever_the_leading_dims(leading):
    original, ours, products = packed(a=nn.Linear(24, 40), b=nn.Linear(24, 40, bias=False), c=Conv1D(40, 24))
    x = torch.randn(*leading, 24)
    for name in "abc":
        torch.testing.assert_close(ours[name](x), original[name](x))
        assert ours[name].weight.shape == original[name].weight.shape
        assert (ours[name].weight.dtype, ours[name].weight.device) == (torch.float32, CPU)
    assert (products.products, products.rows_looked_up) == (3, 0)


def test_rows_of_the_wrong_width_never_reach_the_kernels():
    _, ours, products = packed(a=nn.Linear(24, 40))
    with pytest.raises(ValueError, match="24 inputs cannot multiply rows of 48"):
        ours.a(torch.randn(2, 48))
    assert not products.products


@pytest.mark.parametrize("make", [lambda: nn.Linear(24, 24), lambda: Conv1D(24, 24)])
@pytest.mark.parametrize(
    "use",
    [
        lambda weight, x: x @ weight.T,
        lambda weight, x: weight @ x.T,
        lambda weight, x: functional.linear(x, weight=weight),
        lambda weight, x: functional.linear(x, weight[:, :]),
        lambda weight, x: torch.cat([x, weight]),
        lambda weight, x: weight.float().data * 2,
        lambda weight, x: weight[3, 2:],
        lambda weight, x: weight[-1],
        lambda weight, x: functional.embedding(torch.tensor([1, 5]), weight, max_norm=0.05),
    ],
)
def test_code_that_reads_a_weight_gets_its_numbers(make, use):
    original, ours, _ = packed(a=make())
    x = torch.randn(3, 24)
    torch.testing.assert_close(use(ours.a.weight, x), use(original.a.weight, x))


def test_a_weight_that_is_changed_in_place_changes_the_product():
    original, ours, _ = packed(a=nn.Linear(24, 40))
    x = torch.randn(3, 24)
    with torch.inference_mode():
        ours.a.weight.div_(2)
    ours.a.weight.data.add_(1)
    original.a.weight.div_(2).add_(1)
    torch.testing.assert_close(ours.a(x), original.a(x))


def test_an_embedding_keeps_its_own_forward_and_looks_up_only_its_rows():
    class Scaled(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens) * torch.tensor(3.0).to(self.weight.dtype) + self.weight[0, :]

    original, ours, products = packed(table=Scaled(50, 24, padding_idx=1))
    tokens = torch.tensor([[1, 49], [7, 7]])
    torch.testing.assert_close(ours.table(tokens), original.table(tokens))
    assert products.rows_looked_up == 5
    assert not list(ours.parameters())


def test_routers_narrow_matrices_and_modules_that_do_more_stay_as_they_are():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked = nn.Linear(24, 24)
    hooked.register_forward_hook(lambda _module, _inputs, out: -out)
    left = {"gate": nn.Linear(24, 64), "narrow": nn.Linear(24, 2), "doubled": Doubled(24, 24), "hooked": hooked}
    _, ours, _ = packed(**left, gate_proj=nn.Linear(24, 64))
    assert [name for name, module in ours.items() if isinstance(module, PackedLinear)] == ["gate_proj"]


def test_a_module_in_two_places_has_one_stand_in():
    shared = nn.Linear(24, 24)
    _, ours, _ = packed(a=shared, b=shared)
    assert isinstance(ours.b, PackedLinear)
    assert ours.a is ours.b


@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "gelu_accurate"])
def test_a_gelu_that_is_spelled_out_becomes_torchs_own(name):
    original, ours, _ = packed(act=ACT2FN[name])
    x = torch.linspace(-8, 8, 1000)
    assert isinstance(ours.act, nn.GELU)
    torch.testing.assert_close(ours.act(x), original.act(x))
