"""A tiny random model of the same architecture as a real one, in which windows and scalings take effect early."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bentobelt import families
from bentobelt.errors import Unsupported, brief
from bentobelt.families.config import head_dim
from bentobelt.graph.program import Program

VOCABULARY = 256
MAX_PARAMETERS = 200_000_000
MAX_HEADS = 4
SMALL_WIDTH = 96
MAX_KV_HEADS = 2
MAX_INTERMEDIATE = 64
SHORT_CONTEXT = 12  # shorter than the probe's prompts
CEILINGS = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"), VOCABULARY),
    **dict.fromkeys(("sliding_window", "window_size", "attention_window_size", "sliding_window_size"), 7),
    **dict.fromkeys(
        ("attention_chunk_size", "floor_scale", "index_topk", "chunk_size", "mamba_chunk_size"), SHORT_CONTEXT
    ),
    **dict.fromkeys(("ffn_dim", "ffn_hidden_size", "dff", "decoder_ffn_dim", "encoder_ffn_dim"), MAX_INTERMEDIATE),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "n_group", "topk_group", "moe_topk", "moe_k"), 2),
    "attn_logit_softcapping": 2.0,
}
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
WIDTHS = ("hidden_size", "n_embd", "d_model", "n_embed", "word_embed_proj_dim")


def build(config: Any) -> Any:
    """Every layer is kept, since layers differ. Heads are dropped if the architecture lets them be."""
    for fewer_heads in (True, False):
        try:
            small = _shrink(config.to_dict(), fewer_heads)
            return _random(type(config).from_dict(small))
        except Exception as error:
            reason = brief(error)
    raise Unsupported(f"no small copy of it could be built ({reason})")


def program(config: Any) -> Program:
    """For checking kernels, which are compiled for the real heads. It ends once it has had each kind of layer."""
    small = copy.deepcopy(config)
    fields = config.to_dict()
    vars(small).update(
        {name: _shrink_number(name, value, fields) for name, value in fields.items() if _is_number(value)}
    )
    kinds = [(layer.cache, type(layer.inputs[0])) for layer in families.record(config).layers]
    layers = min(config.num_hidden_layers, max(2, *(kinds.index(kind) + 1 for kind in kinds)))
    vars(small).update(head_dim=head_dim(config), hidden_size=SMALL_WIDTH, num_hidden_layers=layers)
    return families.record(small)


def _random(config: Any) -> Any:
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise Unsupported("it stays too large")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
        # As initialized, attention is too even, and biases are too small, to show a fault.
        for weight in model.parameters():
            deviation = 0.1 if weight.ndim == 1 else 0.7 * max(weight.shape[-2:]) ** -0.5
            weight += torch.randn_like(weight) * deviation
        model(torch.arange(8)[None], use_cache=False)  # a shrunken config may build and yet not run
    return model


def _shrink(config: dict[str, Any], fewer_heads: bool) -> dict[str, Any]:
    small: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, dict):
            small[name] = _shrink(value, fewer_heads)
        elif isinstance(name, str) and _is_number(value):
            small[name] = _shrink_number(name, value, config)
        else:
            small[name] = value
    small.pop("quantization_config", None)
    if "n_inner" in small:  # None stands for four times the width
        small["n_inner"] = MAX_INTERMEDIATE
    if "llama_4_scaling_beta" in small:
        small["original_max_position_embeddings"] = SHORT_CONTEXT
    if fewer_heads:
        _drop_heads(small)
    return small


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _shrink_number(name: str, value: float, config: dict[str, Any]) -> float:
    if "intermediate_size" in name and "conv_kernel" not in config:
        return min(value, MAX_INTERMEDIATE)
    if name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
        return VOCABULARY - 1
    if name in CEILINGS:
        return min(value, CEILINGS[name])
    return value


def _drop_heads(config: dict[str, Any]) -> None:
    """Each head stays as wide as it was, so the model's width shrinks with their number."""
    heads_name = next((name for name in HEADS if isinstance(config.get(name), int)), None)
    if heads_name is None or config[heads_name] <= MAX_HEADS:
        return
    heads = config[heads_name]
    config[heads_name] = MAX_HEADS
    kv_heads = config.get("num_key_value_heads")
    if kv_heads == heads:
        config["num_key_value_heads"] = MAX_HEADS
    elif kv_heads:
        config["num_key_value_heads"] = min(kv_heads, MAX_KV_HEADS)
    for name in WIDTHS:
        if isinstance(config.get(name), int):
            config[name] = config[name] // heads * MAX_HEADS
