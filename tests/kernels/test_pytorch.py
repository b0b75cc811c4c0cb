import pytest
import torch

from bentobelt.kernels.pytorch.backend import TorchKernels
from tests.kernels import attention_checks as checks

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-2}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layer", checks.LAYERS)
def test_a_layers_attention_agrees_with_the_oracle(dtype, layer):
    checks.check_attend(TorchKernels(dtype, checks.CAPACITY, CPU), TOLERANCES[dtype], **checks.LAYERS[layer])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("options", checks.OPTIONS)
@pytest.mark.parametrize("shape", checks.HEAD_SHAPES)
def test_paged_attention_agrees_with_the_oracle(dtype, options, shape):
    checks.check_paged_attention(TorchKernels(dtype, checks.CAPACITY, CPU), TOLERANCES[dtype], options, shape)
