"""What a family is written in. Nothing is computed here: each function returns a `Value` that says how to.

A value is a row for each token, so heads lie side by side in it. `name` is a module's, as in the checkpoint: its weight
is `{name}.weight`. Every backend runs any combination of these, and fuses the usual ones.
"""

import itertools
from collections.abc import Sequence

from bentobelt.errors import Unsupported
from bentobelt.graph import nodes
from bentobelt.graph.nodes import Activation, KVCache, Module, Norm, Rotary, Value


def embed(name: str, vocabulary: int, width: int, scale: float = 1.0) -> Value:
    """Each token's row of the table, times `scale`."""
    return nodes.Embed((), width, Module(name, vocabulary, width, is_table=True), scale)


def linear(x: Value, name: str, outputs: int) -> Value:
    """With a bias if the checkpoint has one, and with each row's LoRA adapter."""
    return nodes.Linear((x,), outputs, (Module(name, outputs, x.width),))


def head(x: Value, name: str, vocabulary: int, tied_to: str | None = None) -> Value:
    """The linear layer that gives logits. It may be tied to the embedding of that name."""
    table = Module(tied_to, vocabulary, x.width, is_table=True) if tied_to else None
    return nodes.Linear((x,), vocabulary, (Module(name, vocabulary, x.width, is_table=True, tied_to=table),))


def rms_norm(x: Value, name: str, eps: float, size: int = 0, offset: float = 0.0, scale: float = 1.0) -> Value:
    """Of the whole row, or of each head of `size` apart. It is then multiplied by (weight + offset) * scale."""
    _count_heads(x, size or x.width)
    return nodes.RmsNorm((x,), x.width, Norm(name, size or x.width, eps, offset, scale))


def layer_norm(x: Value, name: str, eps: float) -> Value:
    """Of the whole row, with a bias if the checkpoint has one."""
    return nodes.LayerNorm((x,), x.width, Norm(name, x.width, eps))


def activation(x: Value, function: Activation) -> Value:
    return nodes.Activate((x,), x.width, function)


def mul(x: Value, y: Value) -> Value:
    return nodes.Multiply((x, y), _same_width(x, y))


def add(x: Value, y: Value, scale: float = 1.0) -> Value:
    """x + scale * y. A residual goes first."""
    return nodes.Add((x, y), _same_width(x, y), scale)


def softcap(x: Value, cap: float | None) -> Value:
    """cap * tanh(x / cap), or x if there is no cap."""
    return nodes.Softcap((x,), x.width, cap) if cap else x


def split(x: Value, widths: Sequence[int]) -> list[Value]:
    if sum(widths) != x.width:
        raise Unsupported(f"rows of {x.width} cannot be split into {list(widths)}")
    starts = itertools.accumulate(widths, initial=0)
    return [nodes.Slice((x,), width, start) for width, start in zip(widths, starts, strict=False)]


def rope(x: Value, head_dim: int, rotary: Rotary) -> Value:
    """Turns each head by its token's position."""
    _count_heads(x, head_dim)
    if not 0 < rotary.dim <= head_dim:
        raise Unsupported(f"its rotary embedding is for {rotary.dim} dims, in heads of {head_dim}")
    return nodes.Rope((x,), x.width, head_dim, rotary)


def attend(
    queries: Value,
    keys: Value,
    values: Value,
    head_dim: int,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Value:
    """Causal attention, which gives the layer a KV cache. Keys may have fewer heads, which the queries then share.

    Scores are multiplied by `scale`, by default 1 / sqrt(head_dim), and then capped. With a `window`, a token sees only
    that many positions, its own included.
    """
    heads = _count_heads(queries, head_dim)
    kv_heads = _count_heads(keys, head_dim)
    if heads % kv_heads:
        raise Unsupported(f"its {heads} heads cannot share {kv_heads} heads of keys and values")
    _same_width(keys, values)
    cache = KVCache(kv_heads, head_dim, head_dim, window or 0)
    scale = head_dim**-0.5 if scale is None else scale
    return nodes.Attend((queries, keys, values), queries.width, cache, scale, softcap or 0.0)


def attend_within(queries: Value, keys: Value, values: Value, head_dim: int) -> Value:
    """An encoder's attention: each token sees its whole text, and nothing is cached. The caller may bias the scores."""
    width = _same_width(queries, keys, values)
    return nodes.AttendWithin((queries, keys, values), width, _count_heads(queries, head_dim), head_dim**-0.5)


def _count_heads(x: Value, head_dim: int) -> int:
    if x.width % head_dim:
        raise Unsupported(f"rows of {x.width} are no whole number of heads of {head_dim}")
    return x.width // head_dim


def _same_width(first: Value, *others: Value) -> int:
    """The kernels check no bounds."""
    if any(other.width != first.width for other in others):
        raise Unsupported(f"rows of the widths {[each.width for each in (first, *others)]} do not go together")
    return first.width
