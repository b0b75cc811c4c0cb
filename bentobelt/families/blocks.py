"""The parts that most decoders share, under the names that Llama gave their weights."""

from collections.abc import Sequence

from bentobelt.families.config import Config, activation_named, head_dim
from bentobelt.graph import ops
from bentobelt.graph.nodes import Rotary, Router, Value

EMBEDDING = "model.embed_tokens"
MLP_PARTS = ("gate_proj", "up_proj", "down_proj")


def embed(config: Config, scale: float = 1.0) -> Value:
    return ops.embed(EMBEDDING, config.vocab_size, config.hidden_size, scale)


def project_qkv(config: Config, x: Value, name: str) -> tuple[Value, Value, Value]:
    dim = head_dim(config)
    queries = ops.linear(x, f"{name}.q_proj", config.num_attention_heads * dim)
    keys = ops.linear(x, f"{name}.k_proj", config.num_key_value_heads * dim)
    values = ops.linear(x, f"{name}.v_proj", config.num_key_value_heads * dim)
    return queries, keys, values


def attention(
    config: Config,
    queries: Value,
    keys: Value,
    values: Value,
    name: str,
    rotary: Rotary | None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: str | None = None,
    gate: Value | None = None,
    out: str = "o_proj",
) -> Value:
    """RoPE, then `ops.attend`, times the sigmoid of any `gate`, and then the projection `out`."""
    dim = head_dim(config)
    if rotary:
        queries = ops.rope(queries, dim, rotary)
        keys = ops.rope(keys, dim, rotary)
    attended = ops.attend(queries, keys, values, dim, scale, window, softcap, sinks)
    if gate:
        attended = ops.mul(attended, ops.activation(gate, "sigmoid"))
    return ops.linear(attended, f"{name}.{out}", config.hidden_size)


def gated_mlp(
    config: Config, x: Value, name: str, activation: str | None = None, width: int = 0, parts: Sequence[str] = MLP_PARTS
) -> Value:
    """`activation` is by transformers' name. It and the `width` are by default the config's."""
    gate, up = (ops.linear(x, f"{name}.{part}", width or config.intermediate_size) for part in parts[:2])
    gated = ops.mul(ops.activation(gate, activation_named(activation or config.hidden_act)), up)
    return ops.linear(gated, f"{name}.{parts[2]}", config.hidden_size)


def route(x: Value, name: str, experts: int, router: Router) -> Value:
    return ops.route(ops.linear(x, name, experts, exact=True), router)


def gated_experts(x: Value, routing: Value, name: str, width: int, activation: str) -> Value:
    """Each is a gated MLP."""
    gate, up = (ops.expert_linear(x, routing, f"{name}.{part}", width) for part in MLP_PARTS[:2])
    gated = ops.mul(ops.activation(gate, activation_named(activation)), up)
    return ops.weighted_sum(ops.expert_linear(gated, routing, f"{name}.down_proj", x.width, apart=True), routing)


def draft_input(embedded: Value, hidden: Value, name: str, eps: float) -> Value:
    """What a draft head's layer starts from."""
    both = ops.join(ops.rms_norm(embedded, f"{name}.enorm", eps), ops.rms_norm(hidden, f"{name}.hnorm", eps))
    return ops.linear(both, f"{name}.eh_proj", hidden.width)


def head(config: Config, x: Value, embedding: str = EMBEDDING) -> Value:
    is_tied = getattr(config, "tie_word_embeddings", False)
    return ops.head(x, "lm_head", config.vocab_size, tied_to=embedding if is_tied else None)
