"""The architectures that we read from GGUF: each one's tensors, and what its config has beyond Llama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from bentobelt.checkpoints.gguf.metadata import Metadata
from bentobelt.checkpoints.gguf.rotary import DEFAULT_THETA

Config: TypeAlias = dict[str, Any]


class Place(NamedTuple):
    name: str  # in safetensors. With {expert}, the file's one tensor holds a matrix for each expert
    shape: str  # the names of its dimensions, which `network.py` gives their sizes


Places: TypeAlias = Mapping[str, Place]  # by their names in GGUF

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
OUTSIDE_LAYERS = {
    EMBEDDING: Place("model.embed_tokens.weight", "vocabulary hidden"),
    "output_norm.weight": Place("model.norm.weight", "hidden"),
}
UNTIED_HEAD = {HEAD: Place("lm_head.weight", "vocabulary hidden")}

NORMS = {
    "attn_norm.weight": Place("input_layernorm.weight", "hidden"),
    "ffn_norm.weight": Place("post_attention_layernorm.weight", "hidden"),
}
SANDWICH_NORMS = {
    "attn_norm.weight": Place("input_layernorm.weight", "hidden"),
    "post_attention_norm.weight": Place("post_attention_layernorm.weight", "hidden"),
    "ffn_norm.weight": Place("pre_feedforward_layernorm.weight", "hidden"),
    "post_ffw_norm.weight": Place("post_feedforward_layernorm.weight", "hidden"),
}
HEAD_NORMS = {
    "attn_q_norm.weight": Place("self_attn.q_norm.weight", "head"),
    "attn_k_norm.weight": Place("self_attn.k_norm.weight", "head"),
}
OLMO2_NORMS = {
    "attn_q_norm.weight": Place("self_attn.q_norm.weight", "queries"),
    "attn_k_norm.weight": Place("self_attn.k_norm.weight", "keys"),
    "post_attention_norm.weight": Place("post_attention_layernorm.weight", "hidden"),
    "post_ffw_norm.weight": Place("post_feedforward_layernorm.weight", "hidden"),
}
ATTENTION = {
    "attn_q.weight": Place("self_attn.q_proj.weight", "queries hidden"),
    "attn_k.weight": Place("self_attn.k_proj.weight", "keys hidden"),
    "attn_v.weight": Place("self_attn.v_proj.weight", "keys hidden"),
    "attn_output.weight": Place("self_attn.o_proj.weight", "hidden queries"),
}
QKV_BIASES = {
    "attn_q.bias": Place("self_attn.q_proj.bias", "queries"),
    "attn_k.bias": Place("self_attn.k_proj.bias", "keys"),
    "attn_v.bias": Place("self_attn.v_proj.bias", "keys"),
}
ATTENTION_BIASES = QKV_BIASES | {"attn_output.bias": Place("self_attn.o_proj.bias", "hidden")}
MLP = {
    "ffn_gate.weight": Place("mlp.gate_proj.weight", "mlp hidden"),
    "ffn_up.weight": Place("mlp.up_proj.weight", "mlp hidden"),
    "ffn_down.weight": Place("mlp.down_proj.weight", "hidden mlp"),
}
MLP_BIASES = {
    "ffn_gate.bias": Place("mlp.gate_proj.bias", "mlp"),
    "ffn_up.bias": Place("mlp.up_proj.bias", "mlp"),
    "ffn_down.bias": Place("mlp.down_proj.bias", "hidden"),
}
FUSED = {
    "attn_qkv.weight": Place("self_attn.qkv_proj.weight", "qkv hidden"),
    "attn_output.weight": Place("self_attn.o_proj.weight", "hidden queries"),
    "ffn_up.weight": Place("mlp.gate_up_proj.weight", "gate_up hidden"),
    "ffn_down.weight": Place("mlp.down_proj.weight", "hidden mlp"),
}
MIXTRAL_EXPERTS = {
    "ffn_gate_inp.weight": Place("block_sparse_moe.gate.weight", "experts hidden"),
    "ffn_gate_exps.weight": Place("block_sparse_moe.experts.{expert}.w1.weight", "experts mlp hidden"),
    "ffn_down_exps.weight": Place("block_sparse_moe.experts.{expert}.w2.weight", "experts hidden mlp"),
    "ffn_up_exps.weight": Place("block_sparse_moe.experts.{expert}.w3.weight", "experts mlp hidden"),
}
QWEN_EXPERTS = {
    "ffn_gate_inp.weight": Place("mlp.gate.weight", "experts hidden"),
    "ffn_gate_exps.weight": Place("mlp.experts.{expert}.gate_proj.weight", "experts expert_mlp hidden"),
    "ffn_up_exps.weight": Place("mlp.experts.{expert}.up_proj.weight", "experts expert_mlp hidden"),
    "ffn_down_exps.weight": Place("mlp.experts.{expert}.down_proj.weight", "experts hidden expert_mlp"),
}
INTERLEAVED_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}

# The files do not say how Gemma scales its queries. Only the models of 27B, with this many layers, do it unusually.
GEMMA2_27B_LAYERS = 46
GEMMA3_27B_LAYERS = 62
SMOLLM3_PERIOD = 4  # the last of each so many layers does not rotate


def _as_llama(metadata: Metadata, config: Config) -> Config:
    return {}


def _mixtral(metadata: Metadata, config: Config) -> Config:
    return {**_routing(metadata), "sliding_window": None}


def _qwen3_moe(metadata: Metadata, config: Config) -> Config:
    routing = _routing(metadata)
    return {
        "num_experts": routing["num_local_experts"],
        "num_experts_per_tok": routing["num_experts_per_tok"],
        "moe_intermediate_size": metadata.whole("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _smollm3(metadata: Metadata, config: Config) -> Config:
    layers = config["num_hidden_layers"]
    rotates = [int((layer + 1) % SMOLLM3_PERIOD != 0) for layer in range(layers)]
    if metadata.has("attention.rope_pattern"):
        rotates = metadata.items("attention.rope_pattern", int, layers)
    return {"no_rope_layers": rotates}


def _gemma(metadata: Metadata, config: Config) -> Config:
    return {"hidden_act": "gelu_pytorch_tanh"}


def _gemma2(metadata: Metadata, config: Config) -> Config:
    theta = config["rope_parameters"]["rope_theta"]
    if metadata.number("rope.freq_base_swa", theta) != theta:
        raise metadata.refusal("rope.freq_base_swa")
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": metadata.whole("attention.sliding_window", 4096),
        "layer_types": _layer_types(metadata, config, period=2),
        "query_pre_attn_scalar": _query_scalar(config, GEMMA2_27B_LAYERS),
        "attn_logit_softcapping": metadata.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 30.0),
    }


def _gemma3(metadata: Metadata, config: Config) -> Config:
    window = metadata.whole("attention.sliding_window", 0, least=0)
    sliding_rope = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", DEFAULT_THETA)}
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _layer_types(metadata, config, period=6 if window else 1),
        "query_pre_attn_scalar": _query_scalar(config, GEMMA3_27B_LAYERS),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0) or None,
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": sliding_rope},
    }


def _phi3(metadata: Metadata, config: Config) -> Config:
    context = config["max_position_embeddings"]
    return {
        "sliding_window": metadata.whole("attention.sliding_window", 0, least=0) or None,
        "original_max_position_embeddings": config["rope_parameters"].get("original_max_position_embeddings", context),
    }


def _granite(metadata: Metadata, config: Config) -> Config:
    if not metadata.flag("rope.scaling.finetuned", True):  # Granite's way to say that nothing rotates
        raise metadata.refusal("rope.scaling.finetuned")
    return {
        "attention_multiplier": metadata.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": metadata.number("embedding_scale", 1.0),
        "residual_multiplier": metadata.number("residual_scale", 1.0),
        "logits_scaling": metadata.number("logit_scale"),
    }


def _ministral3(metadata: Metadata, config: Config) -> Config:
    rope = config["rope_parameters"]
    if rope["rope_type"] != "yarn":
        raise metadata.refusal("attention.temperature_scale")
    temperature = {"llama_4_scaling_beta": metadata.number("attention.temperature_scale", 0.0)}
    return {"sliding_window": None, "rope_parameters": rope | temperature}


def _routing(metadata: Metadata) -> Config:
    experts = metadata.whole("expert_count")
    used = metadata.whole("expert_used_count")
    if used > experts:
        raise metadata.refusal("expert_used_count")
    return {"num_local_experts": experts, "num_experts_per_tok": used}


def _layer_types(metadata: Metadata, config: Config, period: int) -> list[str]:
    """Unless the file says otherwise, the last of each `period` layers sees everything."""
    layers = config["num_hidden_layers"]
    if metadata.has_list("attention.sliding_window_pattern"):
        slides = metadata.items("attention.sliding_window_pattern", int, layers)
    else:
        period = metadata.whole("attention.sliding_window_pattern", period)
        slides = [(layer + 1) % period for layer in range(layers)]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _query_scalar(config: Config, layers_of_27b: int) -> int:
    if config["num_hidden_layers"] == layers_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    layer: Places
    configure: Callable[[Metadata, Config], Config] = _as_llama
    optional: Mapping[str, Places] = field(default_factory=dict)  # by the config's flag that says they are there
    interleaves: bool = False  # the converter reorders the rows of INTERLEAVED_HEADS
    added_to_norms: float = 0  # by the converter
    may_rotate_part: bool = False
    variants: Mapping[str, "Architecture"] = field(default_factory=dict)  # by a key that is set only in their files


BIASES = {"attention_bias": ATTENTION_BIASES, "mlp_bias": MLP_BIASES}
LLAMA = Architecture("llama", "LlamaForCausalLM", NORMS | ATTENTION | MLP, optional=BIASES, interleaves=True)
MIXTRAL = Architecture("mixtral", "MixtralForCausalLM", NORMS | ATTENTION | MIXTRAL_EXPERTS, _mixtral, interleaves=True)
MINISTRAL3 = Architecture("ministral3", "Ministral3ForCausalLM", LLAMA.layer, _ministral3, interleaves=True)

ARCHITECTURES = {  # by `general.architecture`
    "llama": replace(LLAMA, variants={"expert_count": MIXTRAL}),
    "mistral3": replace(LLAMA, variants={"attention.temperature_scale": MINISTRAL3}),
    "smollm3": replace(LLAMA, model_type="smollm3", class_name="SmolLM3ForCausalLM", configure=_smollm3),
    "granite": replace(LLAMA, model_type="granite", class_name="GraniteForCausalLM", configure=_granite),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM", NORMS | ATTENTION | QKV_BIASES | MLP),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", NORMS | HEAD_NORMS | ATTENTION | MLP),
    "qwen3moe": Architecture(
        "qwen3_moe", "Qwen3MoeForCausalLM", NORMS | HEAD_NORMS | ATTENTION | QWEN_EXPERTS, _qwen3_moe
    ),
    "gemma": Architecture("gemma", "GemmaForCausalLM", NORMS | ATTENTION | MLP, _gemma, added_to_norms=1),
    "gemma2": Architecture("gemma2", "Gemma2ForCausalLM", SANDWICH_NORMS | ATTENTION | MLP, _gemma2, added_to_norms=1),
    "gemma3": Architecture(
        "gemma3_text", "Gemma3ForCausalLM", SANDWICH_NORMS | HEAD_NORMS | ATTENTION | MLP, _gemma3, added_to_norms=1
    ),
    "phi3": Architecture("phi3", "Phi3ForCausalLM", NORMS | FUSED, _phi3, may_rotate_part=True),
    "olmo2": Architecture("olmo2", "Olmo2ForCausalLM", OLMO2_NORMS | ATTENTION | MLP),
}
