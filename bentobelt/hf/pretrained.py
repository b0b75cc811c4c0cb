"""What transformers reads of a checkpoint. A second start on the tuned path never imports this."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from bentobelt.checkpoints import multimodal
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import Unsupported
from bentobelt.graph.program import WeightCounts

OWN_CODE = "it brings its own code, which runs only for a model in the settings, with BENTOBELT_TRUST_REMOTE_CODE=true"


def read_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """Of a multimodal model, that of its text model. Raises Unsupported if it shows that the model cannot be served."""
    own_code = (checkpoint.read_json("config.json") or {}).get("auto_map", {})
    try:
        config = AutoConfig.from_pretrained(**checkpoint.pretrained(), trust_remote_code=trust_remote_code)
    except ValueError:
        if own_code and not trust_remote_code:
            raise Unsupported(OWN_CODE) from None
        raise
    config = multimodal.text_config(config)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        if "AutoModelForCausalLM" not in own_code:
            raise Unsupported(f"transformers has no causal language model of the type {config.model_type}")
        if not trust_remote_code:
            raise Unsupported(OWN_CODE)
    return config


def model_arguments(config: Any) -> dict[str, Any]:
    """For `from_config` and `from_pretrained`."""
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return {"attn_implementation": "eager"}  # transformers' default attention leaves out the cap on scores
    return {}


def count_weights(config: Any, trust_remote_code: bool) -> WeightCounts | None:
    """None if the model cannot be built without its weights."""
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        tables = {id(module.weight) for module in ends if module is not None}
    except Exception:
        return None
    in_tables = sum(weight.numel() for weight in model.parameters() if id(weight) in tables)
    return WeightCounts(layers=model.num_parameters() - in_tables, tables=in_tables)


def load_model(checkpoint: Checkpoint, dtype: torch.dtype | str, trust_remote_code: bool, **arguments: Any) -> Any:
    """All at once, on the CPU."""
    model, report = checkpoint.load(
        AutoModelForCausalLM, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True, **arguments
    )
    missing = sorted(report["missing_keys"])
    if missing:  # transformers would fill them with noise
        raise Unsupported(f"its files lack {len(missing)} of a causal language model's weights, such as {missing[0]}")
    return model.eval()
