"""The matrix product on a GPU."""

import triton
from torch import Tensor

from bentobelt.kernels.cuda import fused
from bentobelt.kernels.interface import Activation
from bentobelt.kernels.pytorch.products import TorchProducts

GATE_COLUMNS = 1024


class TritonProducts(TorchProducts):
    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        rows = len(both)
        dim = both.shape[1] // 2
        out = both.new_empty(rows, dim)
        if rows:
            grid = (rows, triton.cdiv(dim, GATE_COLUMNS))
            fused.gated[grid](both, out, DIM=dim, WIDTH=GATE_COLUMNS, GELU=activation == "gelu_tanh")
        return out
