"""Tiny models as GGUF files. The container, the tensors' names and the blocks are all by the `gguf` package."""

import json

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from tests import tiny

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": tiny.backend().get_vocab_size()}
ARCHITECTURES = {"gemma3_text": "gemma3", "qwen3_moe": "qwen3moe", "mixtral": "llama"}  # where the names differ
INTERLEAVING = ("llama", "granite", "smollm3")
NUMBERS = {  # GGUF's keys, and the fields of a config
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def build(kind="llama", **changes):
    return tiny.build(kind, **SHAPE | changes)


def write(model, file, types=(Type.F32,), values=None, tensors=None, **splitting):
    """Matrices take `types` in turn, and are rounded in the model too. `values` and `tensors` are added."""
    architecture = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    arrays = {}
    matrices = 0
    for name, weight in _named(model, architecture):
        kind = Type.F32
        if weight.ndim > 1 and "gate_inp" not in name:
            kind = types[matrices % len(types)]
            matrices += 1
            weight.copy_(torch.from_numpy(gguf.dequantize(blocks(weight, kind), kind)))
        arrays[name] = (blocks(_as_converted(name, weight, model.config, architecture), kind), kind)
    arrays |= {name: (array, None) for name, array in (tensors or {}).items()}
    return save(file, architecture, _metadata(model.config, architecture) | (values or {}), arrays, **splitting)


def save(file, architecture, values, arrays, **splitting):
    """With a vocabulary. A value of None is left out, and each array comes with its type."""
    writer = gguf.GGUFWriter(file, architecture, **splitting)
    for key, value in (_vocabulary() | values).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (array, kind) in arrays.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def blocks(weight, kind):
    """Rounding twice gives the same blocks, for the types that the tests use."""
    return gguf.quantize(weight.contiguous().numpy().copy(), kind)


def _metadata(config, architecture):
    values = {key: getattr(config, field, None) for key, field in NUMBERS.items()}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    values["rope.freq_base"] = float(rope["rope_theta"])
    return {f"{architecture}.{key}": value for key, value in values.items()}


def _vocabulary():
    saved = json.loads(tiny.backend().to_str())
    ids = saved["model"]["vocab"]
    special = {token["content"] for token in saved["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in special else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in saved["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": tiny.CHATML,
    }


def _named(model, architecture):
    (known,) = [each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            gates, ups = weight.chunk(2, 1)
            yield names.get_name(name.replace("gate_up", "gate")) + ".weight", gates
            yield names.get_name(name.replace("gate_up", "up")) + ".weight", ups
        elif name.endswith("experts.down_proj"):
            yield names.get_name(name) + ".weight", weight
        else:
            yield names.get_name(name, try_suffixes=(".weight", ".bias")), weight


def _as_converted(name, weight, config, architecture):
    role = name.split(".")[-2]
    if architecture in INTERLEAVING and role in ("attn_q", "attn_k"):
        return interleaved(weight, config.head_dim)
    if architecture.startswith("gemma") and role.endswith("norm"):
        return weight + 1
    return weight


def interleaved(weight, head_dim):
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
