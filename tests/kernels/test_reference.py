import pytest
import torch

from bentobelt.graph import ops
from bentobelt.kernels.reference import products
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.reference.products import TorchProducts
from tests.kernels import attention_checks as checks
from tests.kernels import product_checks, running

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-2}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layer", checks.LAYERS)
def test_a_layers_attention_agrees_with_the_oracle(dtype, layer):
    checks.check_attend(ReferenceBackend(dtype, CPU), TOLERANCES[dtype], **checks.LAYERS[layer])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("options", checks.OPTIONS)
@pytest.mark.parametrize("shape", checks.HEAD_SHAPES)
def test_paged_attention_agrees_with_the_oracle(dtype, options, shape):
    checks.check_paged_attention(ReferenceBackend(dtype, CPU), TOLERANCES[dtype], options, shape)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", product_checks.KINDS)
def test_a_quantized_product_is_that_of_the_dequantized_weights(dtype, kind, monkeypatch):
    monkeypatch.setattr(products, "WIDENED_WEIGHTS", 2000)
    product_checks.check_product(TorchProducts(dtype, CPU), TOLERANCES[dtype], kind, rows=5)


@pytest.mark.parametrize("gate", [None, "silu", "gelu_tanh"])
def test_the_parts_of_a_matrix_may_differ_in_format(gate):
    product_checks.check_mixed_parts(TorchProducts(torch.float32, CPU), 1e-5, gate)


def test_four_bits_take_half_a_byte():
    weight = product_checks.quantized(10, bits=4, inputs=64)
    (part,) = TorchProducts(torch.float16, CPU).matrix(weight, weight).parts
    assert part.codes.nbytes == 20 * 32


@pytest.mark.parametrize("kind", product_checks.KINDS)
def test_rows_are_looked_up_in_a_quantized_table(kind):
    table = product_checks.quantized(9, **product_checks.KINDS[kind])
    tokens = torch.tensor([8, 0, 3, 3])
    backend = TorchProducts(torch.float16, CPU)
    torch.testing.assert_close(backend.lookup(tokens, backend.matrix(table)), table.dequantize()[tokens])


def test_rows_are_scaled_added_and_capped():
    def function(x):
        return ops.softcap(ops.add(x, ops.embed("other", 1, 2, scale=4.0), scale=0.25), 2.0)

    backend = ReferenceBackend(torch.float32, CPU)
    found = running.run_on_rows(backend, function, torch.tensor([[1.0, 0.0]]), other=torch.tensor([[1.0, -100.0]]))
    torch.testing.assert_close(found, torch.tensor([[1.5231883, -2.0]]))
