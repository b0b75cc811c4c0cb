import pytest
import torch

from bentobelt.kernels.cpu.backend import CpuKernels
from bentobelt.kernels.interface import Capacity
from bentobelt.models import families
from tests import tiny
from tests.models.architectures import ARCHITECTURES
from tests.models.checks import assert_matches

CAPACITY = Capacity(cache_tokens=1024, context=128, step_tokens=128, sequences=3)
TUNED = {name: changes for name, (path, changes) in ARCHITECTURES.items() if path == "tuned"}


def build(name):
    return tiny.build(name.partition("/")[0], **TUNED[name])


def test_every_family_is_among_the_tested_architectures():
    assert set(families.FAMILIES) <= set(TUNED)


@pytest.mark.parametrize("name", TUNED)
def test_a_description_is_enough_to_match_transformers(name):
    model = build(name)
    assert_matches(tiny.tuned(model, CpuKernels(torch.float32, CAPACITY, 1), CAPACITY.context), model)


def test_each_layer_has_its_own_window():
    layers = families.describe(build("qwen2").config).layers
    assert [layer.window for layer in layers] == [0, 9]


@pytest.mark.parametrize("name", ["qwen3", "llama/tied"])
def test_the_sizes_count_the_numbers_in_every_matrix(name):
    model = build(name)
    counted = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)
    assert families.read_sizes(model.config).weights == counted
