"""Tiny hybrids and models with experts, each with what llama.cpp's converter would write for it.

Tensors are named by the `gguf` package, from the names that they have on the hub.
"""

import re
from dataclasses import dataclass

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tests import tiny
from tests.checkpoints.gguf import writer

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SHAPE = writer.SHAPE | {"num_hidden_layers": 3, "rms_norm_eps": 0.01}
ROPE = {"rope_type": "default", "rope_theta": 300.0}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 64}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 64}
SHAPE_KEYS = {
    "block_count": 3,
    "context_length": 512,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.value_length": 16,
    "attention.layer_norm_rms_epsilon": 0.01,
    "rope.freq_base": 300.0,
}
EXPERT_KEYS = {"expert_count": 8, "expert_used_count": 3, "expert_feed_forward_length": 32}
MAMBA_KEYS = {
    "ssm.conv_kernel": 3,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.inner_size": 192,
    "ssm.time_step_rank": 6,
    "rope.scaling.finetuned": False,
}
GROUPED_ROUTER = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.25}
GROUPED_ROUTER_KEYS = {"expert_group_count": 4, "expert_group_used_count": 2, "expert_weights_scale": 2.25}
RENAMED = {  # from transformers' names to others that the `gguf` package knows, or to GGUF's own
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.e_score_correction_bias$": ".e_score_correction.bias",
    r"\.expert_bias$": ".expert_bias.bias",
    r"(sinks|layer_scalar)$": r"\1.weight",
    r"block_sparse_moe\.router": "block_sparse_moe.router.layer",
    r"shared_mlp\.(gate|up)_proj": r"mlp.shared_expert.\1_proj",
    r"model(\.layers\.0\.mixer)": r"backbone\1",
    r"_b_proj\.\{\}": "_b_proj",
    r".*experts\.\{\}\.(\w+)_proj": r"blk.0.ffn_\1_exps",
    r".*router\.scale": "blk.0.ffn_gate_inp.scale",
    r".*router\.per_expert_scale": "blk.0.ffn_down_exps.scale",
}


@dataclass
class Converted:
    model: torch.nn.Module
    architecture: str
    weights: dict  # what the reader must give. With {} in its name, one stacks a weight for each expert or head
    values: dict  # the metadata, without the architecture's name
    tensors: dict

    def write(self, file, kind=Type.F32):
        arrays = {}
        for name, tensor in self.tensors.items():
            is_matrix = tensor.ndim > 1 and name.endswith(".weight") and not re.search("norm|gate_inp", name)
            own = kind if is_matrix and tensor.shape[-1] % 32 == 0 else Type.F32
            arrays[name] = (writer.blocks(tensor, own), own)
        values = {f"{self.architecture}.{key}": value for key, value in self.values.items()}
        return writer.save(file, self.architecture, values, arrays)

    def change(self, pattern, function):
        for name, tensor in self.tensors.items():
            if re.search(pattern, name):
                self.tensors[name] = function(tensor)
        return self

    def fuse(self, fused, *parts, axis=0):
        for layer in range(self.values["block_count"]):
            names = [f"blk.{layer}.{part}" for part in parts]
            if self.tensors.keys() >= set(names):
                self.tensors[f"blk.{layer}.{fused}"] = torch.cat([self.tensors.pop(name) for name in names], axis)
        return self

    def fuse_qkv(self, suffix="weight"):
        return self.fuse(f"attn_qkv.{suffix}", *(f"attn_{each}.{suffix}" for each in "qkv"))

    def fuse_experts(self):
        return self.fuse("ffn_gate_up_exps.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight", axis=1)

    def add_draft_layer(self):
        layers = self.values["block_count"]
        by_layer = [key for key, value in self.values.items() if isinstance(value, list) and len(value) == layers]
        self.values |= {key: [*self.values[key], max(self.values[key])] for key in by_layer}
        self.values |= {"block_count": layers + 1, "nextn_predict_layers": 1}
        self.tensors[f"blk.{layers}.attn_norm.weight"] = torch.ones(64)
        self.tensors[f"blk.{layers}.nextn.eh_proj.weight"] = torch.ones(64, 128)
        return self

    def add_draft_head(self, copied, ends, added=0):
        """A whole draft layer. `copied` has the module for each layer that it repeats, and `ends` the four others."""
        own = f"blk.{self.values['block_count']}"
        self.add_draft_layer()
        for number, (layer, module) in enumerate(copied.items()):
            for table, old, new in (
                (self.weights, f"model.layers.{layer}", module),
                (self.tensors, f"blk.{layer}", own),
            ):
                found = {name.removeprefix(old): each for name, each in table.items() if name.startswith(f"{old}.")}
                if number and table is self.tensors:
                    found[".post_attention_norm.weight"] = found.pop(".attn_norm.weight")
                table |= {new + name: each for name, each in found.items()}
        for tensor, module in zip(("enorm", "hnorm", "eh_proj", "shared_head_norm"), ends, strict=True):
            weight = self.weights[f"{module}.weight"] = torch.randn((64, 128) if tensor == "eh_proj" else 64)
            self.tensors[f"{own}.nextn.{tensor}.weight"] = weight + added * (weight.ndim == 1)
        return self


def _build(kind, auto_class=AutoModelForCausalLM, **changes):
    config = AutoConfig.for_model(kind, **tiny.SHAPE | SHAPE | {"rope_parameters": dict(ROPE)} | changes)
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for weight in model.state_dict().values():  # some are buffers
        weight += 0.1 * torch.randn_like(weight)
    return model


def _convert(model, architecture, values, named_as=None):
    weights = dict(_apart(model))
    (known,) = [each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == (named_as or architecture)]
    names = gguf.get_tensor_name_map(known, 1)
    tensors = {_in_gguf(name, names): weight for name, weight in weights.items()}
    converted = Converted(model, architecture, weights, SHAPE_KEYS | values, tensors)
    converted.change(r"conv(1d)?\.weight", lambda weight: weight.squeeze(1))
    return converted.change("ssm_a$", lambda weight: -weight.exp())


def _in_gguf(name, names):
    layer = re.search(r"layers\.(\d+)", name)
    name = re.sub(r"layers\.\d+", "layers.0", name)
    for pattern, other in RENAMED.items():
        name = re.sub(pattern, other, name)
    found = name if name.startswith("blk.") else names.get_name(name, try_suffixes=(".weight", ".bias"))
    assert found, name
    return found.replace("blk.0", f"blk.{layer[1]}") if layer else found


def _apart(model):
    """The weights, with the matrices that transformers joins apart again."""
    config = model.config
    for name, weight in model.state_dict().items():
        module, _, last = name.rpartition(".")
        if module.endswith("experts"):
            suffix = "bias" if last.endswith("_bias") else "weight"
            if config.model_type == "gpt_oss":
                weight = weight.mT if suffix == "weight" else weight
                gate, up = weight[:, ::2], weight[:, 1::2]
            else:
                gate, up = weight.chunk(2, 1)
            parts = {"gate_proj": gate, "up_proj": up} if "gate_up" in last else {last.removesuffix("_bias"): weight}
            yield from ((f"{module}.{{}}.{part}.{suffix}", each) for part, each in parts.items())
        elif module.endswith("input_linear"):
            yield from zip(
                (name.replace("input_linear", part) for part in ("gate_proj", "up_proj")), weight.chunk(2), strict=True
            )
        elif module.endswith("kv_b_proj"):
            by_head = weight.unflatten(0, (config.num_attention_heads, -1))
            yield name.replace("kv_b_proj", "k_b_proj.{}"), by_head[:, : config.qk_nope_head_dim].mT
            yield name.replace("kv_b_proj", "v_b_proj.{}"), by_head[:, config.qk_nope_head_dim :]
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            yield name, weight


def _interleave(converted):
    return converted.change(r"attn_[qk]\.", lambda weight: writer.interleaved(weight, 16))


def _as_mamba(converted):
    converted.change("ssm_[ad]$", lambda weight: weight[:, None])
    return _interleave(converted.change("ssm_norm", lambda weight: weight.view(2, -1)))


GRANITE = {
    "attention_multiplier": 0.5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.75,
    "logits_scaling": 2.0,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
}
GRANITE_KEYS = {
    "attention.scale": 0.5,
    "embedding_scale": 3.0,
    "residual_scale": 0.75,
    "logit_scale": 2.0,
    "expert_count": 8,
    "expert_used_count": 3,
}


def granitemoe():
    return _interleave(_convert(_build("granitemoe", **GRANITE), "granitemoe", GRANITE_KEYS))


def granitehybrid():
    mamba = {"mamba_expand": 3, "mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_d_conv": 3}
    layers = {"layer_types": [LINEAR, FULL, LINEAR], "shared_intermediate_size": 32, "mamba_chunk_size": 16}
    values = {"attention.head_count_kv": [0, 2, 0], "expert_shared_feed_forward_length": 32}
    model = _build("granitemoehybrid", **GRANITE, **mamba, **layers)
    return _as_mamba(_convert(model, "granitehybrid", GRANITE_KEYS | MAMBA_KEYS | values))


def nemotron_h(feed_forward="mlp"):
    mamba = {"mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "conv_kernel": 3}
    experts = {"num_experts_per_tok": 3, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 96}
    layers = {"layers_block_type": [LINEAR, FULL, feed_forward], "layer_norm_epsilon": 0.02, "moe_latent_size": 32}
    model = _build("nemotron_h", **mamba, **experts, **layers, **GROUPED_ROUTER)
    values = MAMBA_KEYS | {"attention.head_count_kv": [0, 2, 0], "feed_forward_length": [0, 0, 96]}
    values["attention.layer_norm_epsilon"] = 0.02
    if feed_forward == "mlp":
        return _as_mamba(_convert(model, "nemotron_h", values))
    values |= {"expert_shared_feed_forward_length": 96, "expert_weights_norm": True, "moe_latent_size": 32}
    return _as_mamba(_convert(model, "nemotron_h_moe", values | EXPERT_KEYS | GROUPED_ROUTER_KEYS))


def _delta_net(architecture, kind, values, **changes):
    """It has 2 key heads of 16, and 6 value heads of 32."""
    model = _build(
        kind,
        layer_types=[LINEAR, FULL, LINEAR],
        rope_parameters=ROPE | {"partial_rotary_factor": 0.5},
        linear_num_key_heads=2,
        linear_key_head_dim=16,
        linear_num_value_heads=6,
        linear_value_head_dim=32,
        linear_conv_kernel_dim=3,
        **changes,
    )
    values = MAMBA_KEYS | {"rope.dimension_count": 8, "full_attention_interval": 2} | values
    converted = _convert(model, architecture, values, named_as="qwen35moe" if architecture == "qwen3next" else None)
    return converted.change(r"(?<!ssm_)norm\.", lambda weight: weight + 1)


def _tile_value_heads(converted):
    def tiled(weight):
        return weight.unflatten(0, (2, 3, -1)).transpose(0, 1).flatten(0, 2)

    converted.change("attn_qkv|ssm_conv1d", lambda weight: torch.cat([weight[:64], tiled(weight[64:])]))
    converted.change("attn_gate|ssm_(a$|dt|alpha|beta)", tiled)
    converted.values["rope.dimension_sections"] = [2, 1, 1, 0]
    return converted.change("ssm_out", lambda weight: tiled(weight.T).T)


def _delta_net_with_experts(architecture):
    sizes = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    values = EXPERT_KEYS | {"expert_shared_feed_forward_length": 96, "feed_forward_length": None}
    return _delta_net(architecture, "qwen3_5_moe_text", values, shared_expert_intermediate_size=96, **sizes)


def qwen35():
    listed = {"attention.recurrent_layers": [True, False, True], "full_attention_interval": 4}
    return _tile_value_heads(_delta_net("qwen35", "qwen3_5_text", listed))


def qwen35moe():
    return _tile_value_heads(_delta_net_with_experts("qwen35moe"))


def qwen3next(is_early=False):
    def by_key_head(*parts):
        return torch.cat([part.unflatten(0, (2, -1)) for part in parts], 1).flatten(0, 1)

    converted = _delta_net_with_experts("qwen3next")
    tensors = converted.tensors
    for layer in ("blk.0", "blk.2"):
        b, a = tensors.pop(f"{layer}.ssm_beta.weight"), tensors.pop(f"{layer}.ssm_alpha.weight")
        tensors[f"{layer}.ssm_ba.weight"] = by_key_head(b, a)
        if is_early:
            qkv, z = tensors.pop(f"{layer}.attn_qkv.weight"), tensors.pop(f"{layer}.attn_gate.weight")
            tensors[f"{layer}.ssm_in.weight"] = by_key_head(*qkv.split([32, 32, 192]), z)
    return converted


def qwen3vlmoe():
    model = _build("qwen3_moe", num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32, norm_topk_prob=True)
    values = EXPERT_KEYS | {"rope.dimension_sections": [4, 2, 2, 0], "n_deepstack_layers": 3}
    return _convert(model, "qwen3vlmoe", values)


def gpt_oss():
    """An early file, which does not say that YaRN is not truncated."""
    experts = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 32}
    model = _build("gpt_oss", sliding_window=9, rope_parameters=YARN | {"truncate": False}, **experts)
    return _convert(model, "gpt-oss", EXPERT_KEYS | YARN_KEYS | {"attention.sliding_window": 9})


def _gemma4(values, **changes):
    ropes = {
        FULL: {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.375},
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    }
    layers = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "sliding_window": 9, "global_head_dim": 32}
    model = _build("gemma4_text", rope_parameters=ropes, final_logit_softcapping=3.0, **layers, **changes)
    values = values | {
        "block_count": 4,
        "attention.sliding_window": 9,
        "attention.sliding_window_pattern": [True, False] * 2,
        "attention.key_length": 32,
        "attention.value_length": 32,
        "attention.key_length_swa": 16,
        "attention.value_length_swa": 16,
        "rope.dimension_count": 32,
        "rope.dimension_count_swa": 16,
        "rope.freq_base_swa": 50.0,
        "final_logit_softcapping": 3.0,
    }
    converted = _convert(model, "gemma4", values)
    converted.tensors["rope_freqs.weight"] = torch.tensor([1] * 6 + [1e30] * 10)
    return converted


def gemma4_with_shared_layers():
    """The file has keys and values for one of the layers that do not use their own."""
    values = {"attention.shared_kv_layers": 2, "feed_forward_length": [96, 96, 192, 192]}
    converted = _gemma4(
        values | {"embedding_length_per_layer_input": 32},
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=SHAPE["vocab_size"],
    )
    for name in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"):
        converted.tensors[f"blk.2.{name}"] = converted.tensors[f"blk.0.{name}"]
    return converted


def gemma4_with_experts():
    experts = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}
    heads = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    return _gemma4(
        EXPERT_KEYS | {"attention.head_count_kv": [2, 1] * 2}, hidden_size_per_layer_input=0, **experts, **heads
    )


LFM2 = {"layer_types": ["conv", FULL, "conv"], "conv_L_cache": 4, "norm_eps": 0.01}
LFM2_KEYS = {"attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 4}


def lfm2():
    return _convert(_build("lfm2", intermediate_size=130, block_multiple_of=32, **LFM2), "lfm2", LFM2_KEYS)


def lfm2moe():
    experts = {"num_dense_layers": 1, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    values = LFM2_KEYS | EXPERT_KEYS | {"leading_dense_block_count": 1, "expert_gating_func": 2}
    return _convert(_build("lfm2_moe", **LFM2, **experts), "lfm2moe", values)


def deepseek2(is_early=False):
    """An early file has `kv_b_proj` whole. Here its queries have no low rank either."""
    heads = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}
    experts = {"first_k_dense_replace": 1, "n_shared_experts": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    fields = heads | experts | GROUPED_ROUTER | {"num_key_value_heads": 4, "norm_topk_prob": False}
    rope = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
    model = _build("deepseek_v3", rope_parameters=rope, q_lora_rank=None if is_early else 96, **fields)
    values = EXPERT_KEYS | GROUPED_ROUTER_KEYS | YARN_KEYS
    values |= {
        "rope.scaling.yarn_log_multiplier": 0.0707,
        "rope.dimension_count": 16,
        "leading_dense_block_count": 1,
        "expert_shared_count": 2,
        "attention.q_lora_rank": model.config.q_lora_rank,
        "attention.kv_lora_rank": 64,
    }
    if not is_early:
        latent = {"attention.head_count_kv": 1, "attention.key_length": 80, "attention.value_length": 64}
        return _convert(
            model, "deepseek2", values | latent | {"attention.key_length_mla": 48, "attention.value_length_mla": 24}
        )
    values |= {"attention.head_count_kv": 4, "attention.key_length": 48, "attention.value_length": 24}
    converted = _convert(model, "deepseek2", values)
    converted.weights = {name: weight for name, weight in converted.weights.items() if "_b_proj" not in name}
    converted.tensors = {
        name: tensor for name, tensor in converted.tensors.items() if "attn_k_b" not in name and "attn_v_b" not in name
    }
    for layer, block in enumerate(model.model.layers):
        whole = block.self_attn.kv_b_proj.weight
        converted.weights[f"model.layers.{layer}.self_attn.kv_b_proj.weight"] = whole
        converted.tensors[f"blk.{layer}.attn_kv_b.weight"] = whole
    return converted


def ministral3():
    rope = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.25}
    rope["original_max_position_embeddings"] = 16
    values = {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.25}
    values["rope.scaling.original_context_length"] = 16
    return _interleave(_convert(_build("ministral3", rope_parameters=rope), "mistral3", YARN_KEYS | values))


def muse_glimmer():
    """transformers has no causal model of its text alone, so this one has no head."""
    fields = {"layer_types": [SLIDING, FULL, SLIDING], "layer_rope_theta": [300.0, 0, 300.0], "sliding_window": 9}
    fields |= {"qk_scale_factor": 1.5, "output_multiplier": 0.5, "final_logit_softcapping": 3.0}
    model = torch.nn.Module()
    model.model = _build("muse_glimmer_text", AutoModel, tie_word_embeddings=True, **fields)
    model.config = model.model.config
    values = {"attention.sliding_window": 9, "attention.sliding_window_pattern": [True, False, True]}
    values |= {"logit_scale": 0.5, "final_logit_softcapping": 3.0}
    converted = _convert(model, "muse-glimmer", values, named_as="afmoe")
    converted.change(r"blk.*norm", lambda weight: weight + 1)
    for layer in range(3):
        converted.tensors[f"blk.{layer}.attn_q_norm.weight"] = torch.full((16,), 1.5)
        converted.tensors[f"blk.{layer}.attn_k_norm.weight"] = torch.ones(16)
    return _interleave(converted)
