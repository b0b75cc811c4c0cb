"""Tiny random encoder-decoders."""

import torch
from transformers import AutoConfig

from bentobelt.hf import pretrained
from tests import tiny

TOKENS = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 1, "eos_token_id": 0, "decoder_start_token_id": 1}
T5 = {"d_model": 40, "d_kv": 12, "d_ff": 56, "num_heads": 3, "num_layers": 3, "num_decoder_layers": 2}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
BART = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 3, "encoder_ffn_dim": 56, "decoder_ffn_dim": 40}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "bos_token_id": 2}
CONFIGS = {
    "t5": T5,
    "t5/gated": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "mt5": T5,
    "bart": BART | {"max_position_embeddings": 600},
    "marian": BART | {"scale_embedding": True, "activation_function": "swish", "forced_eos_token_id": 0},
    "whisper": BART | {"num_mel_bins": 10, "max_source_positions": 30, "begin_suppress_tokens": None},
}


def build(kind, **changes):
    config = AutoConfig.for_model(kind.partition("/")[0], **TOKENS | CONFIGS[kind] | changes)
    torch.manual_seed(0)
    model = pretrained.empty_model(config, attn_implementation="eager").eval().requires_grad_(False)
    for name, weight in model.state_dict().items():
        if not (kind == "marian" and "embed_positions" in name):  # which are not saved
            weight += torch.randn_like(weight) * 0.1
    return model


def save(kind, folder, **generation):
    model = build(kind)
    model.generation_config.update(**generation)
    tiny.save(model, folder, template=None)
    return model
