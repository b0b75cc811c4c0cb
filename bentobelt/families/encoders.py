"""The programs that give a text's last hidden states: of encoders, and of decoders that embed or classify."""

from collections import Counter

from bentobelt.families import FAMILIES, bart, bert, logits_of, modernbert
from bentobelt.families.config import Config
from bentobelt.graph import nodes, ops
from bentobelt.graph.nodes import Value
from bentobelt.graph.program import Program

BERTS = ("bert", "camembert", "distilbert", "roberta", "xlm-roberta")
DECODERS = ("gemma3_text", "llama", "mistral", "qwen2", "qwen3")
MODEL_TYPES = (*BERTS, "bart", "modernbert", *DECODERS)


def record(config: Config) -> Program:
    """Of one of MODEL_TYPES. Raises Unsupported if the config asks for what its family lacks."""
    if config.model_type in BERTS:
        return Program.of(bert.model(config))
    if config.model_type == "bart":
        return Program.of(bart.states(config))
    if config.model_type == "modernbert":
        return Program.of(modernbert.model(config))
    is_causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)

    def without_cache(value: Value, _: Counter[Value]) -> Value:
        if not isinstance(value, nodes.Attend):
            return value
        window = value.cache.window
        reach = window + 1 if window and not is_causal else window  # both ways, transformers sees one further
        queries, keys, values = value.inputs
        return ops.attend_within(queries, keys, values, value.cache.key_dim, value.scale, None, reach, is_causal)

    logits = logits_of(FAMILIES[config.model_type], config)
    head = next(each for each in reversed(Program.of(logits).values) if isinstance(each, nodes.Linear))
    return Program.of(head.inputs[0]).rewritten(without_cache)
