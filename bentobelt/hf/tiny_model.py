"""A tiny random model of the same architecture as a real one, in which windows and scalings take effect early."""

import copy
from typing import Any

import torch

from bentobelt import families
from bentobelt.errors import Unsupported, brief
from bentobelt.families.config import head_dim
from bentobelt.graph.program import Program
from bentobelt.hf import pretrained

VOCABULARY = 256
MAX_PARAMETERS = 200_000_000
MAX_HEADS = 4
SMALL_WIDTH = 96
MAX_KV_HEADS = 2
MAX_INTERMEDIATE = 64
SHORT_CONTEXT = 12  # shorter than the probe's prompts
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
CHOSEN_EXPERTS = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
EXPERT_GROUPS = ("n_group", "topk_group")
CEILINGS = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"), VOCABULARY),
    **dict.fromkeys(("sliding_window", "window_size", "attention_window_size", "sliding_window_size"), 7),
    **dict.fromkeys(
        ("attention_chunk_size", "floor_scale", "index_topk", "chunk_size", "mamba_chunk_size"), SHORT_CONTEXT
    ),
    **dict.fromkeys(("ffn_dim", "ffn_hidden_size", "dff", "decoder_ffn_dim", "encoder_ffn_dim"), MAX_INTERMEDIATE),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 32),
    **dict.fromkeys(EXPERTS, 8),
    **dict.fromkeys(CHOSEN_EXPERTS + EXPERT_GROUPS, 2),
    "attn_logit_softcapping": 2.0,
}
ENCODER_DECODER_CEILINGS = {
    **dict.fromkeys(("num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), MAX_INTERMEDIATE),
    **dict.fromkeys(("vocab_size", "decoder_vocab_size"), VOCABULARY),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    "num_heads": MAX_HEADS,
    "max_source_positions": 24,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": SHORT_CONTEXT,
}
LAYER_LISTS = ("layer_types", "layers_block_type", "mlp_layer_types", "no_rope_layers", "layer_rope_theta")
DENSE_FIRST_LAYERS = ("first_k_dense_replace", "num_dense_layers")
RECURRENT_HEADS = (("linear_num_value_heads", "linear_num_key_heads"), ("mamba_num_heads", "n_groups"))  # and groups
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
WIDTHS = ("hidden_size", "n_embd", "d_model", "n_embed", "word_embed_proj_dim")


def build(config: Any) -> Any:
    """Heads are dropped if the architecture lets them be."""
    for fewer_heads in (True, False):
        try:
            return _random(_small_config(config, fewer_heads))
        except Exception as error:
            reason = brief(error)
    raise Unsupported(f"no small copy of it could be built ({reason})")


def program(config: Any) -> Program:
    """For checking kernels, which are compiled for the real heads.

    Every row takes every expert. Otherwise 16-bit rounding could choose another one, which would look like a fault.
    """
    small = _small_config(config, fewer_heads=False)
    if families.is_encoder_decoder(config):
        return families.record(small)
    vars(small).update(head_dim=head_dim(config.per_layer_config[0]), hidden_size=SMALL_WIDTH)
    routing = dict.fromkeys(EXPERTS + CHOSEN_EXPERTS, 2) | dict.fromkeys(EXPERT_GROUPS, 1)
    vars(small).update({name: count for name, count in routing.items() if vars(small).get(name)})
    return families.record(small)


def _small_config(config: Any, fewer_heads: bool) -> Any:
    if families.is_encoder_decoder(config):
        small = copy.deepcopy(config)
        numbers = {name: value for name, value in vars(small).items() if _is_number(value)}
        vars(small).update(
            {name: min(numbers[name], most) for name, most in ENCODER_DECODER_CEILINGS.items() if name in numbers}
        )
        return small
    fields = config.to_dict()
    if config.model_type in families.FAMILIES:  # of any other, nobody has said how its layers differ
        fields = _fewer_layers(fields, config.num_hidden_layers)
    return type(config).from_dict(_shrink(fields, fewer_heads))


def _fewer_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """The first ones, up to where it has had each kind. A deep random model would magnify rounding."""
    lists = {name: config[name] for name in LAYER_LISTS if config.get(name)}
    kinds = list(zip(*lists.values(), strict=False))
    plain_first = max((config.get(name) or 0) for name in DENSE_FIRST_LAYERS)
    count = max(2, plain_first + 1, config.get("decoder_sparse_step") or 1, *(kinds.index(kind) + 1 for kind in kinds))
    shared = count if config.get("num_kv_shared_layers") else 0  # each kind once more, with no cache of its own
    if count + shared >= layers:
        return config
    fewer = {name: items[:count] + items[:shared] for name, items in lists.items()}
    if own := config.get("per_layer_config"):
        first = {int(index): fields for index, fields in own.items() if int(index) < count}
        fewer["per_layer_config"] = first | {count + index: first[index] for index in first if shared}
    if shared:
        fewer["num_kv_shared_layers"] = shared
    if "num_hidden_layers" in config:
        fewer["num_hidden_layers"] = count + shared
    return config | fewer


def _random(config: Any) -> Any:
    with torch.device("meta"):
        if pretrained.empty_model(config).num_parameters() > MAX_PARAMETERS:
            raise Unsupported("it stays too large")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = pretrained.empty_model(config, dtype=torch.float32, attn_implementation="eager").eval()
        # As initialized, attention is too even, biases are too small, and states forget too soon, to show a fault.
        for name, weight in model.state_dict().items():
            if name.endswith("A_log"):
                weight.fill_(-2)
            if weight.is_floating_point() and weight.ndim:
                weight += torch.randn_like(weight) * (0.1 if weight.ndim == 1 else 0.7 * max(weight.shape[-2:]) ** -0.5)
        for module in model.modules():  # scores that are not scaled would be far sharper than a trained model's
            if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
                module.q_norm.weight *= len(module.q_norm.weight) ** -0.5
        if not config.is_encoder_decoder:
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
        _drop_recurrent_heads(small)
    return small


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _shrink_number(name: str, value: float, config: dict[str, Any]) -> float:
    if "intermediate_size" in name and not ("conv_kernel" in config and "num_attention_heads" not in config):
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
    for own in (config.get("per_layer_config") or {}).values():
        if "num_key_value_heads" in own:
            own["num_key_value_heads"] = 1
    kv_heads = config.get("num_key_value_heads")
    if kv_heads == heads:
        config["num_key_value_heads"] = MAX_HEADS
    elif kv_heads:
        config["num_key_value_heads"] = min(kv_heads, MAX_KV_HEADS)
    for name in WIDTHS:
        if isinstance(config.get(name), int):
            config[name] = config[name] // heads * MAX_HEADS


def _drop_recurrent_heads(config: dict[str, Any]) -> None:
    if "num_attention_heads" not in config:  # then its width goes with them
        return
    for heads, groups in RECURRENT_HEADS:
        if config.get(heads) and config.get(groups, 0) > MAX_KV_HEADS:
            config[heads] = config[heads] // config[groups] * MAX_KV_HEADS
            config[groups] = MAX_KV_HEADS
    if "mamba_n_heads" in config and isinstance(config.get("mamba_d_head"), int):
        config["mamba_n_heads"] = config["mamba_expand"] * config["hidden_size"] // config["mamba_d_head"]
