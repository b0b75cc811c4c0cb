"""Tiny models, as `"MODEL_TYPE/VARIANT": (the path that it should take, changes to its config)`.

docs/models.md lists the same types.
"""

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
WINDOW = {"sliding_window": 9}
DERIVED = {"head_dim": None, "num_key_value_heads": None}
LONG = {"original_max_position_embeddings": 32, "factor": 16.0, "rope_theta": 100.0}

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
    "llama/relu": ("paged", {"hidden_act": "relu"}),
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
    "cohere": ("paged", {}),
    "cohere2": ("paged", WINDOW),
    "deepseek_v3": (
        "paged",
        {
            "head_dim": None,
            "num_key_value_heads": 4,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "n_group": 1,
            "topk_group": 1,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 8,
            "v_head_dim": 10,
            **EXPERTS,
        },
    ),
    "falcon": ("paged", DERIVED),
    "glm4": ("paged", {}),
    "gpt2": ("paged", DERIVED),
    "gpt_bigcode": ("paged", DERIVED),
    "gpt_neox": ("paged", {"hidden_size": 64, **DERIVED}),
    "gpt_oss": ("paged", {"num_local_experts": 4, "intermediate_size": 16, **EXPERTS, **WINDOW}),
    "ministral3": ("paged", {}),
    "mixtral": ("paged", {"num_local_experts": 4, "intermediate_size": 16, **WINDOW}),
    "olmo2": ("paged", {}),
    "olmoe": ("paged", {"num_experts": 4, "intermediate_size": 16, **EXPERTS}),
    "opt": ("paged", {"ffn_dim": 64, "word_embed_proj_dim": 48, **DERIVED}),
    "phi": ("paged", {}),
    "phimoe": ("paged", {"num_local_experts": 4, "intermediate_size": 16, **WINDOW}),
    "qwen2_moe": (
        "paged",
        {"num_experts": 4, "shared_expert_intermediate_size": 16, "use_sliding_window": True, **EXPERTS, **WINDOW},
    ),
    "qwen3_moe": ("paged", {"num_experts": 4, **EXPERTS}),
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
    "lfm2": ("plain", {"layer_types": ["conv", "full_attention"]}),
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
