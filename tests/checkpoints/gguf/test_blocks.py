import gguf
import numpy as np
import pytest
import torch

from bentobelt.checkpoints.gguf.blocks import BLOCK_TYPES
from bentobelt.checkpoints.gguf.index import Entry, Index
from bentobelt.checkpoints.gguf.reader import open_weights
from bentobelt.kernels.cpu.backend import CpuBackend

SHAPE = (40, 512)


def random_weights(type_name, folder):
    """Ours, and the `gguf` package's, from the same random bytes. Blocks whose weights are huge or NaN are left out."""
    kind = gguf.GGMLQuantizationType[type_name]
    weights_in_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(8000, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, kind)).max(1)
    data = blocks[(sizes > 0.01) & (sizes < 100)]
    data = np.resize(data, (SHAPE[0] * SHAPE[1] // weights_in_block, block_bytes))
    (folder / "blocks").write_bytes(data.tobytes())
    index = Index({"w": Entry(0, 0, data.size, type_name, SHAPE)}, [data.size], type_name)
    with open_weights("blocks", [folder / "blocks"], index) as weights:
        return weights.get("w"), torch.from_numpy(gguf.dequantize(data, kind).reshape(SHAPE))


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_a_type_keeps_its_integers_and_means_what_the_gguf_package_says(type_name, tmp_path):
    ours, theirs = random_weights(type_name, tmp_path)
    assert ours.bits == max(4, int(next(filter(str.isdigit, type_name))))
    torch.testing.assert_close(ours.dequantize(), theirs, atol=1e-5, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_the_cpus_kernels_hold_a_type_exactly_and_multiply_by_it(type_name, tmp_path):
    ours, theirs = random_weights(type_name, tmp_path)
    products = CpuBackend(torch.float32, threads=1)
    matrix = products.matrix(ours)
    torch.testing.assert_close(products.lookup(torch.arange(SHAPE[0]), matrix), theirs, atol=1e-4, rtol=1e-6)
    x = torch.randn(5, SHAPE[1], generator=torch.Generator().manual_seed(0))
    share = 0.01 if ours.scale_multipliers is None else 0.015  # scales that are powers of two cost inputs half a bit
    assert (products.multiply(x, matrix) - x @ theirs.T).norm() < share * (x @ theirs.T).norm()


def test_a_type_with_no_kernel_is_held_at_8_bits_and_the_log_says_so(tmp_path, caplog):
    ours, theirs = random_weights("IQ3_S", tmp_path)
    assert ours.bits == 8
    assert (ours.dequantize() - theirs).norm() < 0.01 * theirs.norm()
    assert "IQ3_S, which has no kernel" in caplog.text
