"""Vision towers. Each file has how one family cuts an image up, encodes it, and puts it in a prompt."""

from bentobelt.families.vision.gemma3 import Gemma3
from bentobelt.families.vision.gemma4 import Gemma4
from bentobelt.families.vision.mistral3 import Mistral3
from bentobelt.families.vision.qwen3_vl import Qwen3VL
from bentobelt.families.vision.smolvlm import SmolVLM
from bentobelt.families.vision.tower import Tower

TOWERS: dict[str, type[Tower]] = {  # by the whole model's `model_type`
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": SmolVLM,
    "mistral3": Mistral3,
    "qwen3_5": Qwen3VL,
    "qwen3_5_moe": Qwen3VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "smolvlm": SmolVLM,
}
