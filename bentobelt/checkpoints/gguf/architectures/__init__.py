"""The architectures that we read from GGUF. Each is a function that reads a file's metadata, and lays out its tensors.

A key that it does not read or ignore, or a tensor that it gives no place, has the file refused.
"""

from collections.abc import Callable

from bentobelt.checkpoints.gguf.architectures import (
    deepseek,
    gemma,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    muse_glimmer,
    nemotron,
    qwen,
    qwen35,
)
from bentobelt.checkpoints.gguf.layout import Layout
from bentobelt.checkpoints.gguf.source import Source

ARCHITECTURES: dict[str, Callable[[Source], Layout]] = {  # by `general.architecture`
    "llama": llama.llama,
    "mistral3": llama.mistral3,
    "smollm3": llama.smollm3,
    "phi3": llama.phi3,
    "olmo2": llama.olmo2,
    "granite": granite.granite,
    "granitemoe": granite.granitemoe,
    "granitehybrid": granite.granitehybrid,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3moe,
    "qwen3vl": qwen.qwen3,
    "qwen3vlmoe": qwen.qwen3moe,
    "qwen3next": qwen35.qwen3next,
    "qwen35": qwen35.qwen35,
    "qwen35moe": qwen35.qwen35moe,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma4.gemma4,
    "gpt-oss": gpt_oss.gpt_oss,
    "nemotron_h": nemotron.nemotron_h,
    "nemotron_h_moe": nemotron.nemotron_h,
    "lfm2": lfm2.lfm2,
    "lfm2moe": lfm2.lfm2moe,
    "deepseek2": deepseek.deepseek2,
    "muse-glimmer": muse_glimmer.muse_glimmer,
}
