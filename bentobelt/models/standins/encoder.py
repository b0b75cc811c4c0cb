"""The stand-in for a whole layer of BERT's kind on a CPU. It takes and gives padded batches."""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bentobelt.kernels.cpu.encoder import CpuEncoder, EncoderLayer, Norm, Piece, pieces
from bentobelt.kernels.interface import Matrix
from bentobelt.models.standins.linear import is_altered


@dataclass(frozen=True)
class Anatomy:
    """Where a layer keeps its parts."""

    attention: str = "attention.self"
    projections: tuple[str, ...] = ("query", "key", "value")  # within the attention
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp_in: str = "intermediate.dense"
    activation: str = "intermediate.intermediate_act_fn"
    mlp_out: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    takes_position_bias: bool = False  # as its third argument. It then returns a tuple

    @property
    def qkv(self) -> list[str]:
        return [f"{self.attention}.{name}" for name in self.projections]


ANATOMIES = {  # by transformers' folder and class
    "bert.BertLayer": Anatomy(),
    "camembert.CamembertLayer": Anatomy(),
    "electra.ElectraLayer": Anatomy(),
    "roberta.RobertaLayer": Anatomy(),
    "xlm_roberta.XLMRobertaLayer": Anatomy(),
    "distilbert.TransformerBlock": Anatomy(
        attention="attention",
        projections=("q_lin", "k_lin", "v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp_in="ffn.lin1",
        activation="ffn.activation",
        mlp_out="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
    "mpnet.MPNetLayer": Anatomy(
        attention="attention.attn",
        projections=("q", "k", "v"),
        attention_out="attention.attn.o",
        attention_norm="attention.LayerNorm",
        takes_position_bias=True,
    ),
}
HIDING_BIAS = -1000  # added to a score, this or less leaves a key no weight
JoinLinears = Callable[[list[Any]], Matrix]  # those that take one input, as one matrix with their biases


def anatomy_of(layer: nn.Module) -> Anatomy | None:
    """None unless it is such a layer, just as transformers made it."""
    package, *folders = type(layer).__module__.split(".")
    anatomy = ANATOMIES.get(f"{''.join(folders[1:2])}.{type(layer).__name__}") if package == "transformers" else None
    if anatomy is None or getattr(layer, "is_decoder", False) or any(map(is_altered, layer.modules())):
        return None
    parts = dict(layer.named_modules())
    linears = [parts.get(name) for name in (*anatomy.qkv, anatomy.attention_out, anatomy.mlp_in, anatomy.mlp_out)]
    norms = [parts.get(name) for name in (anatomy.attention_norm, anatomy.mlp_norm)]
    is_plain = {type(each) for each in linears} == {nn.Linear} and {type(each) for each in norms} == {nn.LayerNorm}
    return anatomy if is_plain and type(parts.get(anatomy.activation)).__name__ == "GELUActivation" else None


class SharedEncoder:
    """What the layers of one model have in common. Any thread may use it."""

    def __init__(self, kernels: CpuEncoder, lock: threading.Lock, skips_masked: bool) -> None:
        self._skips_masked = skips_masked
        self._last = threading.local()  # a mask and its pieces, since every layer gets the same one
        self._kernels = kernels
        self._lock = lock

    def run(self, layer: EncoderLayer, states: Tensor, mask: Tensor | None, position_bias: Tensor | None) -> Tensor:
        texts, positions, width = states.shape
        x = states.detach().float().reshape(-1, width).contiguous()
        batch = self._batch(mask, texts, positions)
        if position_bias is not None:
            if position_bias.shape[1:] != (layer.heads, positions, positions):  # the kernels check no bounds
                raise ValueError(f"a position bias of the shape {list(position_bias.shape)} does not fit this layer")
            position_bias = position_bias[0].detach().float().contiguous()
        with self._lock:
            out = self._kernels.run(layer, x, batch, position_bias)
        return out.view(states.shape).to(states.dtype)

    def _batch(self, mask: Tensor | None, texts: int, positions: int) -> list[Piece]:
        """`mask` is [texts, 1, queries, keys]: true or zero where a key is seen."""
        if mask is None:
            return pieces(np.ones((texts, positions), bool), self._skips_masked)
        last = self._last
        known = getattr(last, "mask", None)
        if known is None or known() is not mask:
            sees = mask.numpy() if mask.dtype == torch.bool else mask.float().numpy() == 0
            if sees.ndim != 4 or not (sees == sees[:, :1, :1]).all():
                raise ValueError(
                    "an accelerated encoder takes a mask of padding, but not one that differs between tokens"
                )
            if mask.dtype != torch.bool and (mask[:, :1, :1].float().numpy()[~sees[:, :1, :1]] > HIDING_BIAS).any():
                raise ValueError("an accelerated encoder takes a mask that hides tokens, but not one that weighs them")
            last.pieces = pieces(np.broadcast_to(sees[:, 0, 0], (texts, positions)), self._skips_masked)
            last.mask = weakref.ref(mask)
        found: list[Piece] = last.pieces
        return found


class PackedLayer(nn.Module):
    def __init__(self, layer: nn.Module, anatomy: Anatomy, join: JoinLinears, shared: SharedEncoder) -> None:
        nn.Module.__init__(self)  # and not that of the layer's own class
        part: Any = layer.get_submodule
        self._layer = EncoderLayer(
            heads=part(anatomy.attention_out).in_features // part(anatomy.attention).attention_head_size,
            qkv=join([part(name) for name in anatomy.qkv]),
            attention_out=join([part(anatomy.attention_out)]),
            attention_norm=_norm(part(anatomy.attention_norm)),
            mlp_in=join([part(anatomy.mlp_in)]),
            mlp_out=join([part(anatomy.mlp_out)]),
            mlp_norm=_norm(part(anatomy.mlp_norm)),
        )
        self._takes_position_bias = anatomy.takes_position_bias
        self._shared = shared

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, *more: Any, **options: Any) -> Any:
        if options.get("output_attentions"):
            raise ValueError("an accelerated encoder keeps no attention weights, so it takes no output_attentions")
        if self._takes_position_bias:
            return (self._shared.run(self._layer, hidden_states, attention_mask, more[0]),)
        return self._shared.run(self._layer, hidden_states, attention_mask, None)


@functools.cache
def packed_class(original: type) -> type[PackedLayer]:
    """transformers finds the layers whose outputs it records by their class."""
    return type(f"Packed{original.__name__}", (PackedLayer, original), {})


def _norm(norm: Any) -> Norm:
    return Norm(norm.weight.detach().float().clone(), norm.bias.detach().float().clone(), norm.eps)
