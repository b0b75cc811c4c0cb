"""Tiny models, as `"MODEL_TYPE/VARIANT": (the path that it should take, changes to its config)`.

docs/models.md lists the same types.
"""

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
WINDOW = {"sliding_window": 9}
DERIVED = {"head_dim": None, "num_key_value_heads": None}
LONG = {"original_max_position_embeddings": 32, "factor": 16.0, "rope_theta": 100.0}
YARN = {"rope_type": "yarn", **LONG}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
QWEN_EXPERTS = {"num_experts": 6, **EXPERTS}
DELTA_NET = {
    "layer_types": [LINEAR, FULL],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 36,
}
SHARED_EXPERT = {"shared_expert_intermediate_size": 20, **QWEN_EXPERTS}
GEMMA4 = {"layer_types": [SLIDING, FULL], "global_head_dim": 24, "final_logit_softcapping": 3.0, **WINDOW}
GEMMA4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, **GEMMA4}
GROUPED_EXPERTS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, **EXPERTS}
LATENT = {
    "head_dim": None,
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 6,
    "v_head_dim": 10,
    **GROUPED_EXPERTS,
}
NEMOTRON = {
    "num_hidden_layers": None,
    "mamba_num_heads": 4,
    "mamba_head_dim": 10,
    "ssm_state_size": 6,
    "n_groups": 2,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 20,
    **GROUPED_EXPERTS,
}
GRANITE4 = {"layer_types": [LINEAR, FULL], "mamba_n_heads": 2, "mamba_d_state": 8, "shared_intermediate_size": 20}
GRANITE4 |= {"mamba_chunk_size": 16, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}}

ARCHITECTURES = {
    "llama": ("tuned", {"attention_bias": True, "mlp_bias": True}),
    "llama/tied": ("tuned", {"tie_word_embeddings": True}),
    "llama/linear": ("tuned", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}),
    "llama/dynamic": ("tuned", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}),
    "llama/yarn": ("tuned", {"rope_parameters": {"rope_type": "yarn", **LONG}}),
    "llama/llama3": (
        "tuned",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONG}},
    ),
    "llama/gelu": ("tuned", {"hidden_act": "gelu"}),
    "llama/relu": ("tuned", {"hidden_act": "relu"}),
    "llama/mish": ("paged", {"hidden_act": "mish"}),
    "mistral": ("tuned", WINDOW),
    "qwen2": ("tuned", {"use_sliding_window": True, "max_window_layers": 1, **WINDOW}),
    "qwen3": ("tuned", {"head_dim": 20}),
    "smollm3": ("tuned", {"no_rope_layers": [1, 0]}),
    "gemma": ("tuned", {}),
    "gemma2": ("tuned", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **WINDOW}),
    "gemma3_text": ("tuned", {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}),
    "granite": (
        "tuned",
        {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0},
    ),
    "phi3": ("tuned", WINDOW),
    "phi3/partial": ("tuned", {"partial_rotary_factor": 0.5}),
    "olmo3/yarn": (
        "tuned",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "yarn", **LONG},
            },
            **WINDOW,
        },
    ),
    "granitemoe": (
        "tuned",
        {"num_local_experts": 5, "intermediate_size": 40, "residual_multiplier": 0.4, "attention_multiplier": 0.2},
    ),
    "mixtral": ("tuned", {"num_local_experts": 4, "intermediate_size": 16, **WINDOW}),
    "qwen3_moe": ("tuned", {"mlp_only_layers": [0], **QWEN_EXPERTS}),
    "gpt_oss": ("tuned", {"num_local_experts": 4, "intermediate_size": 48, "swiglu_limit": 0.8, **EXPERTS, **WINDOW}),
    "qwen3_5_text": ("tuned", DELTA_NET),
    "qwen3_5_moe_text": ("tuned", DELTA_NET | SHARED_EXPERT),
    "qwen3_next": ("tuned", DELTA_NET | SHARED_EXPERT),
    "qwen3_vl_text": ("tuned", MROPE),
    "qwen3_vl_moe_text": ("tuned", MROPE | QWEN_EXPERTS),
    "gemma4_text": (
        "tuned",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 333},
    ),
    "gemma4_text/experts": (
        "tuned",
        GEMMA4_LARGE | QWEN_EXPERTS | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2},
    ),
    "gemma4_unified_text": ("tuned", GEMMA4_LARGE),
    "nemotron_h": ("tuned", {"layers_block_type": [LINEAR, "moe", FULL, "mlp"], **NEMOTRON}),
    "nemotron_h/latent": ("tuned", {"layers_block_type": [LINEAR, "moe"], "moe_latent_size": 24, **NEMOTRON}),
    "granitemoehybrid": ("tuned", {"num_local_experts": 4, "intermediate_size": 16, **GRANITE4}),
    "granitemoehybrid/dense": ("tuned", {"num_local_experts": 0, "position_embedding_type": "rope", **GRANITE4}),
    "lfm2": ("tuned", {"layer_types": ["conv", FULL], "block_multiple_of": 16, "conv_bias": True}),
    "lfm2_moe": ("tuned", {"layer_types": ["conv", FULL], "num_dense_layers": 1, **QWEN_EXPERTS}),
    "deepseek_v3": (
        "tuned",
        LATENT
        | {
            "first_k_dense_replace": 1,
            "q_lora_rank": None,
            "rope_parameters": YARN | {"mscale_all_dim": 0.7, "mscale": 1.0},
        },
    ),
    "glm4_moe_lite": ("tuned", {"q_lora_rank": 16, **LATENT}),
    "ministral3": ("tuned", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}),
    "muse_glimmer_text": ("tuned", {"layer_types": [SLIDING, FULL], "layer_rope_theta": [10000.0, 0], **WINDOW}),
    "cohere": ("paged", {}),
    "cohere2": ("paged", WINDOW),
    "falcon": ("paged", DERIVED),
    "glm4": ("paged", {}),
    "gpt2": ("paged", DERIVED),
    "gpt_bigcode": ("paged", DERIVED),
    "gpt_neox": ("paged", {"hidden_size": 64, **DERIVED}),
    "olmo2": ("paged", {}),
    "olmoe": ("paged", {"num_experts": 4, "intermediate_size": 16, **EXPERTS}),
    "opt": ("paged", {"ffn_dim": 64, "word_embed_proj_dim": 48, **DERIVED}),
    "phi": ("paged", {}),
    "phimoe": ("paged", {"num_local_experts": 4, "intermediate_size": 16, **WINDOW}),
    "qwen2_moe": (
        "paged",
        {"num_experts": 4, "shared_expert_intermediate_size": 16, "use_sliding_window": True, **EXPERTS, **WINDOW},
    ),
    "stablelm": ("paged", {"hidden_size": 64, "head_dim": None}),
    "starcoder2": ("paged", WINDOW),
    "bloom": ("plain", DERIVED),
    "falcon/alibi": ("plain", {"alibi": True, **DERIVED}),
    "gpt_neo": ("plain", {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 9, **DERIVED}),
    "gptj": ("paged", {"rotary_dim": 8, **DERIVED}),
    "jamba": (
        "plain",
        {
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 2,
            "intermediate_size": 16,
            "use_mamba_kernels": False,
        },
    ),
    "llama4_text": (
        "plain",
        {
            "attention_chunk_size": 12,
            "no_rope_layers": [1, 0],
            "floor_scale": 8,
            "intermediate_size": 16,
            "intermediate_size_mlp": 16,
            "num_local_experts": 2,
        },
    ),
    "mamba": ("plain", {"intermediate_size": None}),
    "mpt": ("plain", DERIVED),
}
