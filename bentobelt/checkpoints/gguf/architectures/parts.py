"""The places of the tensors that several architectures have. A `module` is a name in safetensors."""

from bentobelt.checkpoints.gguf.index import Conversion, Strided
from bentobelt.checkpoints.gguf.layout import Config, Place, Places

ONE_ADDED = Conversion(added=1)  # to a norm that multiplies by 1 + weight
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_PROJECTIONS = ("w1", "w3", "w2")

NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
POST_ATTENTION_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
SANDWICH_NORMS = POST_ATTENTION_NORMS | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
LAST_NORM = {"output_norm": "model.norm"}


def linear(
    tensor: str, module: str, shape: tuple[int, ...], conversion: Conversion | None = None, bias: bool = False
) -> Places:
    places = [Place(f"{tensor}.weight", f"{module}.weight", shape, conversion)]
    if bias:
        places.append(Place(f"{tensor}.bias", f"{module}.bias", shape[:-1], conversion))
    return places


def norms(modules: dict[str, str], width: int, conversion: Conversion | None = None) -> Places:
    return [Place(f"{tensor}.weight", f"{module}.weight", (width,), conversion) for tensor, module in modules.items()]


def outside_layers(
    config: Config,
    norm_conversion: Conversion | None = None,
    last_norm: dict[str, str] = LAST_NORM,
    embedding: str = "model.embed_tokens",
) -> Places:
    table = (config["vocab_size"], config["hidden_size"])
    places = linear("token_embd", embedding, table) + norms(last_norm, config["hidden_size"], norm_conversion)
    return places if config["tie_word_embeddings"] else places + linear("output", "lm_head", table)


def attention(
    config: Config,
    module: str = "self_attn",
    *,
    interleaved: bool = False,
    gated: bool = False,
    qkv_bias: bool = False,
    output: str = "o_proj",
) -> Places:
    """If `interleaved`, a head has its two rotary halves in alternate rows. If `gated`, q has a gate's rows too."""
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim
    bias = config.get("attention_bias", False)
    qkv_bias = qkv_bias or bias

    def halves(rows: int) -> Conversion | None:
        order = Strided(0, (rows // head_dim, 2, head_dim // 2), (head_dim, 1, 2))
        return Conversion(rows=(order,)) if interleaved else None

    return [
        *linear("attn_q", f"{module}.q_proj", (2 * queries if gated else queries, hidden), halves(queries), qkv_bias),
        *linear("attn_k", f"{module}.k_proj", (keys, hidden), halves(keys), qkv_bias),
        *linear("attn_v", f"{module}.v_proj", (keys, hidden), bias=qkv_bias),
        *linear("attn_output", f"{module}.{output}", (hidden, queries), bias=bias),
    ]


def mlp(
    hidden: int,
    width: int,
    module: str = "mlp",
    *,
    suffix: str = "",
    stack: tuple[int, ...] = (),
    names: tuple[str, str, str] = PROJECTIONS,
    gated: bool = True,
    bias: bool = False,
) -> Places:
    gate, up, down = names
    return [
        *(linear(f"ffn_gate{suffix}", f"{module}.{gate}", (*stack, width, hidden), bias=bias) if gated else []),
        *linear(f"ffn_up{suffix}", f"{module}.{up}", (*stack, width, hidden), bias=bias),
        *linear(f"ffn_down{suffix}", f"{module}.{down}", (*stack, hidden, width), bias=bias),
    ]


def dense_mlp(config: Config) -> Places:
    return mlp(config["hidden_size"], config["intermediate_size"], bias=config.get("mlp_bias", False))


def experts(
    count: int,
    hidden: int,
    width: int,
    module: str = "mlp.experts",
    *,
    names: tuple[str, str, str] = PROJECTIONS,
    gated: bool = True,
    bias: bool = False,
) -> Places:
    return mlp(hidden, width, module + ".{}", suffix="_exps", stack=(count,), names=names, gated=gated, bias=bias)


def router(count: int, hidden: int, module: str = "mlp.gate", bias: bool = False) -> Places:
    return linear("ffn_gate_inp", module, (count, hidden), bias=bias)


def choice_bias(count: int, name: str) -> Place:
    """It is added to the experts' scores only to choose among them."""
    return Place("exp_probs_b.bias", name, (count,))


def draft_ends(hidden: int, names: tuple[str, str, str, str], conversion: Conversion | None = None) -> Places:
    """Around a draft head's layer: norms of the embedding and the hidden state, their projection, and a last norm."""
    of_embedding, of_hidden, projection, last = names
    own = {"nextn.enorm": of_embedding, "nextn.hnorm": of_hidden, "nextn.shared_head_norm": last}
    return norms(own, hidden, conversion) + linear("nextn.eh_proj", projection, (hidden, 2 * hidden))
