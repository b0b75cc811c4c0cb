"""What a family is written in. Nothing is computed here: each function returns a `Value` that says how to.

A value is a row for each token, so heads lie side by side in it. `name` is a module's, as in the checkpoint: its weight
is `{name}.weight`. Every backend runs any combination of these, and fuses the usual ones.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from bentobelt.errors import Unsupported
from bentobelt.graph import nodes
from bentobelt.graph.nodes import Activation, KVCache, Module, Norm, Parameter, Rotary, Router, Value


def embed(name: str, vocabulary: int, width: int, scale: float = 1.0) -> Value:
    """Each token's row of the table, times `scale`."""
    return nodes.Embed((), width, Module(name, vocabulary, width, is_table=True), scale)


def positions(table: Parameter, offset: int = 0) -> Value:
    """Each token's row of a table of absolute positions, in which position 0 has the row `offset`."""
    return nodes.Positions((), table.shape[1], table, offset)


def linear(
    x: Value, name: str, outputs: int, exact: bool = False, order: Sequence[int] = (), lacks_bias: bool = False
) -> Value:
    """With a bias if the checkpoint has one, and with each row's LoRA adapter.

    An `exact` one is never rounded. With an `order`, output i is the stored matrix's row order[i]. One that
    `lacks_bias` has none, though other products of its input may.
    """
    module = Module(name, outputs, x.width, is_exact=exact, order=tuple(order), lacks_bias=lacks_bias)
    return nodes.Linear((x,), outputs, (module,))


def conv(x: Value, name: str, outputs: int, taps: int) -> Value:
    """One result of a convolution over time, from a row that holds its `taps` frames side by side."""
    _count_heads(x, taps)
    return nodes.Linear((x,), outputs, (Module(name, outputs, x.width, is_exact=True, taps=taps),))


def patch_conv(x: Value, name: str, outputs: int, shape: Sequence[int]) -> Value:
    """A convolution whose stride is its size, from a row that holds one patch of this shape."""
    module = Module(name, outputs, x.width, is_exact=True, stored_shape=tuple(shape))
    return nodes.Linear((x,), outputs, (module,))


def transposed_linear(x: Value, name: str, outputs: int) -> Value:
    """Its matrix is stored as [inputs, outputs]."""
    return nodes.Linear((x,), outputs, (Module(name, outputs, x.width, is_transposed=True),))


def linear_by_head(x: Value, name: str, heads: int, parts: Sequence[Sequence[int]], exact: bool = False) -> list[Value]:
    """For a matrix whose rows are stored head by head. Each of `parts` lists rows of a head, and gives them for all."""
    size = sum(map(len, parts))
    order = [head * size + row for rows in parts for head in range(heads) for row in rows]
    return split(linear(x, name, heads * size, exact, order), [heads * len(rows) for rows in parts])


def head(x: Value, name: str, vocabulary: int, tied_to: str | None = None) -> Value:
    """The linear layer that gives logits. It may be tied to the embedding of that name."""
    table = Module(tied_to, vocabulary, x.width, is_table=True) if tied_to else None
    return nodes.Linear((x,), vocabulary, (Module(name, vocabulary, x.width, is_table=True, tied_to=table),))


def rms_norm(x: Value, name: str | None, eps: float, size: int = 0, offset: float = 0.0, scale: float = 1.0) -> Value:
    """Of the whole row, or of each head of `size` apart. It is then multiplied by (weight + offset) * scale.

    With no `name`, the weight is 1.
    """
    _count_heads(x, size or x.width)
    return nodes.RmsNorm((x,), x.width, Norm(name, size or x.width, eps, offset, scale))


def layer_norm(x: Value, name: str, eps: float) -> Value:
    """Of the whole row, with a bias if the checkpoint has one."""
    return nodes.LayerNorm((x,), x.width, Norm(name, x.width, eps))


def activation(x: Value, function: Activation) -> Value:
    return nodes.Activate((x,), x.width, function)


def mul(x: Value, y: Value) -> Value:
    """`y` may be one number for each row."""
    return nodes.Multiply((x, y), x.width if y.width == 1 else _same_width(x, y))


def scale(x: Value, parameter: str, size: int) -> Value:
    """By the checkpoint's tensor of this whole name, which is as wide as a row, or has one number."""
    return nodes.Scale((x,), x.width, Parameter(parameter, (size,)))


def shift(x: Value, by: Parameter) -> Value:
    """The same row is added to each."""
    return nodes.Shift((x,), x.width, by)


def clamp(x: Value, low: float = -math.inf, high: float = math.inf, shift: float = 0.0) -> Value:
    """`shift` is added afterwards."""
    return nodes.Clamp((x,), x.width, low, high, shift)


def clamp_by(x: Value, low: str, high: str) -> Value:
    """Between the checkpoint's two numbers of these whole names."""
    return nodes.ClampBy((x,), x.width, Parameter(low, ()), Parameter(high, ()))


def join(x: Value, y: Value, heads: int = 1) -> Value:
    """Each head of `x`, followed by that of `y`."""
    _count_heads(x, heads)
    _count_heads(y, heads)
    return nodes.Join((x, y), x.width + y.width, heads)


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


def rope_by(x: Value, head_dim: int, turns: Value) -> Value:
    """As `rope`, by each row's own angles: `turns` has their cosines and sines, for one head or for several in turn."""
    _count_heads(x, turns.width)
    _count_heads(turns, head_dim)
    return nodes.RopeBy((x, turns), x.width, head_dim)


def attend(
    queries: Value,
    keys: Value,
    values: Value,
    head_dim: int,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: str | None = None,
    cache_name: str | None = None,
    bias: Parameter | None = None,
) -> Value:
    """Causal attention, which gives the layer a KV cache. Keys may have fewer heads, which the queries then share.

    Scores are multiplied by `scale`, by default 1 / sqrt(head_dim), and then capped. With a `window`, a token sees only
    that many positions, its own included. `sinks` is the whole name of a tensor with one more score for each head. The
    `cache_name` is for `attend_again` and `attend_across`.

    A `bias` is added to the scaled scores. It is held as [heads, 2 * reach + 1], by a key's position less its query's,
    from -reach to reach. Greater distances get its ends.
    """
    heads = _count_heads(queries, head_dim)
    kv_heads = _count_heads(keys, head_dim)
    if heads % kv_heads:
        raise Unsupported(f"its {heads} heads cannot share {kv_heads} heads of keys and values")
    _same_width(keys, values)
    cache = KVCache(kv_heads, head_dim, head_dim, window or 0)
    scale = head_dim**-0.5 if scale is None else scale
    sink_scores = Parameter(sinks, (heads,)) if sinks else None
    inputs = (queries, keys, values)
    return nodes.Attend(inputs, queries.width, cache, scale, softcap or 0.0, sink_scores, cache_name, bias=bias)


def attend_again(queries: Value, earlier: Value) -> Value:
    """As the `earlier` attention does, to the keys and values that it has cached. It must have a `cache_name`."""
    assert isinstance(earlier, nodes.Attend)
    assert earlier.cache_name
    _same_width(queries, earlier)
    return replace(earlier, inputs=(queries,))


def attend_across(queries: Value, keys: Value, values: Value, own: Value) -> Value:
    """Cross attention, to all of an encoder's tokens. All that the keys and values follow from is that encoder.

    They are cached beside those of the layer's `own` attention, which must have a `cache_name`, and the same heads.
    """
    assert isinstance(own, nodes.Attend)
    assert own.cache_name
    _same_width(queries, keys, values, *own.inputs)
    cache = own.cache._replace(holds_source=True)
    store = nodes.Store((keys, values), 0, cache, own.cache_name)
    return replace(own, inputs=(queries, store), cache=cache, bias=None)


def attend_latent(queries: Value, latent: Value, value_dim: int, scale: float) -> Value:
    """All heads attend to one key, and take its first `value_dim` numbers for the value. Only that key is cached."""
    cache = KVCache(1, latent.width, value_dim, is_latent=True)
    return nodes.Attend((queries, latent), _count_heads(queries, latent.width) * value_dim, cache, scale, 0.0)


def attend_within(
    queries: Value,
    keys: Value,
    values: Value,
    head_dim: int,
    scale: float | None = None,
    bias: Parameter | None = None,
    window: int | None = None,
    causal: bool = False,
) -> Value:
    """An encoder's attention, as `attend` but with no cache. Unless it is `causal`, a token sees both ways."""
    _same_width(keys, values)
    _count_heads(queries, _count_heads(keys, head_dim) * head_dim)
    scale = head_dim**-0.5 if scale is None else scale
    return nodes.AttendWithin((queries, keys, values), queries.width, head_dim, scale, bias, window or 0, causal)


def route(logits: Value, router: Router) -> Value:
    """The routing of each row, from a logit for each expert."""
    size, rest = divmod(logits.width, router.groups)
    if rest or not 0 < router.top_k <= size * router.top_groups <= logits.width or (router.groups > 1 and size < 2):
        raise Unsupported(f"its router cannot choose {router.top_k} of {logits.width} experts")
    return nodes.Route((logits,), 2 * router.top_k, logits.width, router)


def expert_linear(x: Value, routing: Value, name: str, outputs: int, apart: bool = False) -> Value:
    """The products with each of a row's experts, side by side. If its inputs are `apart`, it has one for each of them.

    `name` is as "mlp.experts.up_proj". It has a bias if the checkpoint has one, and takes no adapter.
    """
    assert isinstance(routing, nodes.Route)
    inputs = _count_heads(x, routing.top_k) if apart else x.width
    module = Module(name, outputs, inputs, experts=routing.experts)
    return nodes.ExpertLinear((x, routing), routing.top_k * outputs, (module,))


def weighted_sum(results: Value, routing: Value) -> Value:
    """Of the results of each row's experts."""
    assert isinstance(routing, nodes.Route)
    return nodes.WeightedSum((results, routing), _count_heads(results, routing.top_k))


def head_linear(x: Value, name: str, heads: int, outputs: int) -> Value:
    """Each head of `x` by a matrix of its own, to `outputs`. Those are a stack, as of experts that every row has."""
    return expert_linear(x, nodes.Route((x,), 2 * heads, heads, router=None), name, outputs, apart=True)


def causal_conv(x: Value, name: str, taps: int, bias: bool, activation: Activation | None = None) -> Value:
    """A convolution of each column over the last `taps` tokens, which gives the layer a state."""
    weight = Parameter(f"{name}.weight", (x.width, 1, taps))
    return nodes.CausalConv((x,), x.width, weight, Parameter(f"{name}.bias", (x.width,)) if bias else None, activation)


def gated_delta(q: Value, k: Value, v: Value, dt: Value, beta: Value, name: str, key_dim: int) -> Value:
    """The gated delta rule, as `nodes.Scan` gives it. `dt` and `beta` have a number for each head of `v`."""
    _same_width(dt, beta)
    return _scan((q, k, v, dt, beta), name, key_dim, skip=None)


def ssm_scan(c: Value, b: Value, x: Value, dt: Value, name: str, state_dim: int) -> Value:
    """Mamba-2's recurrence, as `nodes.Scan` gives it. `dt` has a number for each head of `x`."""
    return _scan((c, b, x, dt), name, state_dim, skip=Parameter(f"{name}.D", (dt.width,)))


def _scan(inputs: tuple[Value, ...], name: str, key_dim: int, skip: Parameter | None) -> Value:
    q, k, v, dt, *_ = inputs
    _same_width(q, k)
    _count_heads(v, dt.width)
    if key_dim % 2:
        raise Unsupported(f"its recurrent state has an odd number of rows, {key_dim}")
    _count_heads(dt, _count_heads(k, key_dim))
    a_log, dt_bias = (Parameter(f"{name}.{each}", (dt.width,)) for each in ("A_log", "dt_bias"))
    return nodes.Scan(inputs, v.width, key_dim, a_log, dt_bias, skip)


def _count_heads(x: Value, head_dim: int) -> int:
    if x.width % head_dim:
        raise Unsupported(f"rows of {x.width} are no whole number of heads of {head_dim}")
    return x.width // head_dim


def _same_width(first: Value, *others: Value) -> int:
    """The kernels check no bounds."""
    if any(other.width != first.width for other in others):
        raise Unsupported(f"rows of the widths {[each.width for each in (first, *others)]} do not go together")
    return first.width
