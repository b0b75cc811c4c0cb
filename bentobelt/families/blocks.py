"""The parts that most decoders share, under the names that Llama gave their weights."""

from bentobelt.families.config import Config, activation_named, head_dim
from bentobelt.graph import ops
from bentobelt.graph.nodes import Rotary, Value

EMBEDDING = "model.embed_tokens"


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
) -> Value:
    """RoPE, then `ops.attend`, then `o_proj`."""
    dim = head_dim(config)
    if rotary:
        queries = ops.rope(queries, dim, rotary)
        keys = ops.rope(keys, dim, rotary)
    attended = ops.attend(queries, keys, values, dim, scale, window, softcap)
    return ops.linear(attended, f"{name}.o_proj", config.hidden_size)


def gated_mlp(config: Config, x: Value, name: str, activation: str | None = None) -> Value:
    """`activation` is by transformers' name, and by default the config's `hidden_act`."""
    gate = ops.linear(x, f"{name}.gate_proj", config.intermediate_size)
    up = ops.linear(x, f"{name}.up_proj", config.intermediate_size)
    gated = ops.mul(ops.activation(gate, activation_named(activation or config.hidden_act)), up)
    return ops.linear(gated, f"{name}.down_proj", config.hidden_size)


def head(config: Config, x: Value) -> Value:
    return ops.head(x, "lm_head", config.vocab_size, tied_to=EMBEDDING if config.tie_word_embeddings else None)
