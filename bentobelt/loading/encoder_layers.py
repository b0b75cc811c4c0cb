"""The replacement for a whole layer of BERT's kind, which runs its family's program on padded batches."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bentobelt.families import bert
from bentobelt.graph import nodes
from bentobelt.graph.program import Program
from bentobelt.hf.replacements.linear import is_altered
from bentobelt.kernels.batch import Texts
from bentobelt.kernels.interface import Encoder

LAYERS = {  # by transformers' folder and class
    "bert.BertLayer": bert.Names(),
    "camembert.CamembertLayer": bert.Names(),
    "distilbert.TransformerBlock": bert.DISTILBERT,
    "electra.ElectraLayer": bert.Names(),
    "mpnet.MPNetLayer": bert.MPNET,
    "roberta.RobertaLayer": bert.Names(),
    "vit.ViTLayer": bert.VIT,
    "xlm_roberta.XLMRobertaLayer": bert.Names(),
}
HIDING_BIAS = -1000  # added to a score, this or less leaves a key no weight


def names_of(layer: nn.Module) -> bert.Names | None:
    """None unless it is such a layer, just as transformers made it."""
    package, *folders = type(layer).__module__.split(".")
    names = LAYERS.get(f"{''.join(folders[1:2])}.{type(layer).__name__}") if package == "transformers" else None
    if names is None or getattr(layer, "is_decoder", False) or any(map(is_altered, layer.modules())):
        return None
    parts: dict[str, Any] = dict(layer.named_modules())
    linears = [parts.get(name) for name in (*names.qkv, names.attention_out, names.mlp_in, names.mlp_out)]
    norms: list[Any] = [parts.get(name) for name in (names.attention_norm, names.mlp_norm)]
    is_plain = {type(each) for each in linears} == {nn.Linear} and {type(each) for each in norms} == {nn.LayerNorm}
    has_gelu = type(parts.get(names.activation)).__name__ == "GELUActivation"
    if not (is_plain and has_gelu and norms[0].eps == norms[1].eps):
        return None
    return names if len({parts[name].bias is None for name in names.qkv}) == 1 else None


def record(layer: nn.Module, names: bert.Names) -> Program:
    part: Any = layer.get_submodule
    head_dim = getattr(part(names.attention), "head_dim" if names is bert.VIT else "attention_head_size")
    out = part(names.attention_out)
    sizes = (out.in_features // head_dim, head_dim, part(names.mlp_in).out_features, part(names.mlp_norm).eps)
    return Program.of(bert.layer(nodes.Input((), out.out_features), names, *sizes))


class Padding(NamedTuple):
    """Which rows of a padded batch go through a layer. Those of a text that are seen come first."""

    rows: NDArray[np.intp] | None  # None for all, in order
    positions: NDArray[np.int32]
    lengths: list[int]
    seen: list[int]

    @classmethod
    def of(cls, is_seen: NDArray[np.bool_], skips_masked: bool) -> "Padding":
        """`is_seen` is [texts, positions]."""
        texts, length = is_seen.shape
        seen = is_seen.sum(1)
        if skips_masked:
            rows = np.flatnonzero(is_seen)
            seen = lengths = seen[seen > 0]
        else:
            rows = (np.argsort(~is_seen, axis=1, kind="stable") + length * np.arange(texts)[:, None]).ravel()
            lengths = np.full(texts, length)
        in_order = np.array_equal(rows, np.arange(is_seen.size))
        return cls(None if in_order else rows, (rows % length).astype(np.int32), lengths.tolist(), seen.tolist())


class Masks:
    """Reads the attention masks of one model. Any thread may use it."""

    def __init__(self, skips_masked: bool) -> None:
        self._skips_masked = skips_masked
        self._last = threading.local()  # a mask and its padding, since every layer gets the same one

    def padding(self, mask: Tensor | None, texts: int, positions: int) -> Padding:
        """`mask` is [texts, 1, queries, keys]: true or zero where a key is seen."""
        if mask is None:
            return _without_padding(texts, positions)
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
            last.padding = Padding.of(np.broadcast_to(sees[:, 0, 0], (texts, positions)), self._skips_masked)
            last.mask = weakref.ref(mask)
        found: Padding = last.padding
        return found


@functools.lru_cache(1)
def _without_padding(texts: int, positions: int) -> Padding:
    return Padding.of(np.ones((texts, positions), bool), skips_masked=False)


class PackedLayer(nn.Module):
    def __init__(self, encoder: Encoder, width: int, names: bert.Names, masks: Masks, lock: threading.Lock) -> None:
        nn.Module.__init__(self)  # and not that of the layer's own class
        self._encoder = encoder
        self._width = width
        self._takes_position_bias = names is bert.MPNET  # as its third argument. It then returns a tuple
        self._masks = masks
        self._lock = lock

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, *more: Any, **options: Any) -> Any:
        if options.get("output_attentions"):
            raise ValueError("an accelerated encoder keeps no attention weights, so it takes no output_attentions")
        padding = self._masks.padding(attention_mask, *hidden_states.shape[:2])
        bias = _by_distance(more[0][0].detach()) if self._takes_position_bias and more[0] is not None else None
        if hidden_states.shape[2] != self._width:  # the kernels check no bounds
            raise ValueError(f"states of the shape {list(hidden_states.shape)} do not fit a layer")
        states = (
            hidden_states.detach().float().flatten(0, 1).contiguous().numpy()
        )  # torch's copies would wake its threads
        given = states if padding.rows is None else states[padding.rows]
        with self._lock:
            result = self._encoder.encode(Texts(given, padding.lengths, padding.positions, padding.seen, bias=bias))
        if padding.rows is not None:
            scattered = np.zeros_like(states)
            scattered[padding.rows] = result.numpy()
            result = torch.from_numpy(scattered)
        out = result.view(hidden_states.shape).to(hidden_states.dtype)
        return (out,) if self._takes_position_bias else out


def _by_distance(bias: Tensor) -> Tensor:
    """From [heads, queries, keys], in which it depends only on their distance, to the form of `ops.attend`."""
    return torch.cat([bias[:, 1:, 0].flip(1), bias[:, 0]], 1).float()


@functools.cache
def packed_class(original: type) -> Callable[..., PackedLayer]:
    """transformers finds the layers whose outputs it records by their class."""
    return type(f"Packed{original.__name__}", (PackedLayer, original), {})
