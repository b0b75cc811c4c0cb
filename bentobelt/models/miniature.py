"""A tiny random model of the same architecture as a real one, in which windows and scalings take effect early."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bentobelt.errors import brief
from bentobelt.models.interface import Unsupported

VOCABULARY = 256
MAX_PARAMETERS = 200_000_000
CEILINGS = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"), VOCABULARY),
    **dict.fromkeys(("sliding_window", "window_size", "attention_window_size", "sliding_window_size"), 7),
    **dict.fromkeys(("attention_chunk_size", "floor_scale", "index_topk", "chunk_size", "mamba_chunk_size"), 12),
    **dict.fromkeys(("ffn_dim", "ffn_hidden_size", "dff", "decoder_ffn_dim", "encoder_ffn_dim"), 64),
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
            return _random(type(config).from_dict(_shrink(config.to_dict(), fewer_heads)))
        except Exception as error:
            reason = brief(error)
    raise Unsupported(f"no small copy of it could be built ({reason})")


def _random(config: Any) -> Any:
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise Unsupported("it stays too large")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
        # As initialized, attention is too even, and biases are too small, to show a fault.
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.1 if weight.ndim == 1 else 0.7 * max(weight.shape[-2:]) ** -0.5)
        model(torch.arange(8)[None], use_cache=False)
    return model


def _shrink(config: dict[str, Any], fewer_heads: bool) -> dict[str, Any]:
    small: dict[str, Any] = {
        name: _shrink(value, fewer_heads) if isinstance(value, dict) else value for name, value in config.items()
    }
    small.pop("quantization_config", None)
    for name, value in small.items():
        if not isinstance(name, str) or isinstance(value, bool) or not isinstance(value, int | float):
            continue
        if "intermediate_size" in name and "conv_kernel" not in config:
            small[name] = min(value, 64)
        elif name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            small[name] = VOCABULARY - 1
        elif name in CEILINGS:
            small[name] = min(value, CEILINGS[name])
    if "n_inner" in small:  # None stands for four times the width
        small["n_inner"] = 64
    if "llama_4_scaling_beta" in small:
        small["original_max_position_embeddings"] = 12
    heads_name = next((name for name in HEADS if isinstance(small.get(name), int)), None)
    if fewer_heads and heads_name and small[heads_name] > 4:
        heads, small[heads_name] = small[heads_name], 4
        if kv_heads := small.get("num_key_value_heads"):
            small["num_key_value_heads"] = 4 if kv_heads == heads else min(kv_heads, 2)
        small |= {name: small[name] // heads * 4 for name in WIDTHS if isinstance(small.get(name), int)}
    return small
