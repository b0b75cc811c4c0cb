"""Tiny models that see images, saved as their publishers save them, and transformers' answers for them."""

import base64
import io
import json

import numpy as np
import PIL.Image
import torch
import transformers

from tests import tiny

TEXT = tiny.SHAPE | {"num_hidden_layers": 3, "max_position_embeddings": 2048}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
VISION = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
QWEN = {"hidden_size": 32, "intermediate_size": 40, "depth": 3, "num_heads": 2, "patch_size": 4, "out_hidden_size": 48}
QWEN |= {"num_position_embeddings": 25}
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 4096, "longest_edge": 2**14}, "image_mean": [0.4, 0.5, 0.6]}
MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [3, 2, 1]}
HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 24}
GEMMA4 = VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
GEMMA4_TEXT = {"sliding_window": 24, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
GEMMA4_TEXT |= {"global_head_dim": 16}
QWEN_TOKENS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
GEMMA4_TOKENS = ("<|image|>", "<|image>", "<image|>")
TILES = tuple(f"<row_{line}_col_{column}>" for line in (1, 2, 3) for column in (1, 2, 3))

# The whole config, the image processor, and the special tokens, of which the first takes an image's features.
KINDS = {
    "idefics3": (
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION | {"image_size": 32}},
        ("Idefics3", {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}),
        ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILES),
    ),
    "qwen3_vl": (
        {
            "text_config": TEXT | {"rope_parameters": MROPE},
            "vision_config": QWEN | {"deepstack_visual_indexes": [0, 1]},
        },
        ("Qwen2VL", QWEN_PIXELS),
        QWEN_TOKENS,
    ),
    "qwen3_5": (
        {
            "text_config": TEXT | HYBRID | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}},
            "vision_config": QWEN,
        },
        ("Qwen2VL", QWEN_PIXELS),
        QWEN_TOKENS,
    ),
    "gemma3": (
        {
            "text_config": TEXT | WINDOWS,
            "vision_config": VISION | {"image_size": 48, "vision_use_head": False},
            "mm_tokens_per_image": 36,
        },
        ("Gemma3", {"size": {"height": 48, "width": 48}}),
        ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
    ),
    "gemma4": (
        {
            "text_config": TEXT
            | GEMMA4_TEXT
            | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
            "vision_config": GEMMA4 | {"standardize": True},
        },
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        GEMMA4_TOKENS,
    ),
    "gemma4/small": (
        {
            "text_config": TEXT | GEMMA4_TEXT | {"hidden_size_per_layer_input": 8},
            "vision_config": GEMMA4 | {"use_clipped_linears": True},
        },
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        GEMMA4_TOKENS,
    ),
    "mistral3": (
        {
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": VISION | {"model_type": "pixtral", "head_dim": 16, "image_size": 96, "hidden_act": "silu"},
        },
        ("Pixtral", {"patch_size": 4, "size": {"longest_edge": 96}}),
        ("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    ),
}
PLACEHOLDERS = {"Qwen2VL": "<|vision_start|><|image_pad|><|vision_end|>", "Gemma3": "<start_of_image>"}
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save(kind, folder):
    """Returns transformers' model and its processor."""
    fields, (name, preprocessing), special = KINDS[kind]
    tokenizer = tiny.tokenizer(TEMPLATE.replace("IMAGE", PLACEHOLDERS.get(name, special[0])))
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    tokenizer.pad_token = "<|end|>"
    model_type = kind.split("/")[0]
    key = "image_token_index" if model_type in ("gemma3", "mistral3") else "image_token_id"
    fields = json.loads(json.dumps(fields)) | {key: tokenizer.convert_tokens_to_ids(special[0]), "pad_token_id": 0}
    fields["text_config"]["vocab_size"] = len(tokenizer) + (0 if "gemma" in kind else 16)
    if model_type == "gemma4":
        fields["text_config"]["vocab_size_per_layer_input"] = len(tokenizer)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    model.eval().requires_grad_(False)
    for weight_name, weight in model.state_dict().items():
        if weight_name.endswith(("_min", "_max")):
            weight.fill_(1.5 if weight_name.endswith("_max") else -1.2)
        elif weight_name.endswith("A_log"):
            weight.uniform_(-3, 0)
        else:
            weight += torch.randn_like(weight) * 0.1
    images = getattr(transformers, f"{name}ImageProcessorPil")(**preprocessing)
    for part in (model, tokenizer, images):
        part.save_pretrained(folder)
    return model, _processor(name, images, tokenizer, special)


def _processor(name, images, tokenizer, special):
    """Those that also take video or sound are made without that part, which would need torchvision."""
    options = {"chat_template": tokenizer.chat_template}
    if name == "Idefics3":
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=16, **options)
    if name == "Pixtral":
        return PixtralProcessor(images, tokenizer)
    names = dict(zip(("image_token", "boi_token", "eoi_token"), special, strict=True))
    names |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "[TOOL_CALLS]")
    tokenizer._set_model_specific_special_tokens(names)
    if name == "Gemma3":
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=36, **options)
    kind = transformers.Qwen3VLProcessor if name == "Qwen2VL" else transformers.Gemma4Processor
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    others = {"video_processor": None} | ({"feature_extractor": None} if name == "Gemma4" else {})
    return lenient(image_processor=images, tokenizer=tokenizer, **others, **options)


class PixtralProcessor:
    """transformers' own cannot be imported without torchvision, but its image processor can."""

    def __init__(self, images, tokenizer):
        self.image_processor = images
        self.tokenizer = tokenizer

    def __call__(self, text, images, return_tensors):
        found = self.image_processor(images[0], patch_size=8, return_tensors="pt") if images else {}
        whole, *later = text[0].split("[IMG]")
        for (height, width), after in zip(found.get("image_sizes", []), later, strict=True):
            whole += "[IMG_BREAK]".join(["[IMG]" * (width // 8)] * (height // 8)) + "[IMG_END]" + after
        return {**self.tokenizer([whole], return_tensors="pt"), **found}


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BICUBIC)


def data_url(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def asking(*parts, **image_options):
    """A conversation of one message, from texts and PIL images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part), **image_options}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def inputs_of(processor, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    images = [part for part in parts if not isinstance(part, str)]
    return processor(text=[text], images=[images] if images else None, return_tensors="pt")


def logprobs_of(model, inputs, answer):
    """[tokens of the answer, vocabulary]"""
    extended = dict(inputs)
    length = inputs["input_ids"].shape[1]
    for name, value in inputs.items():
        if name in ("input_ids", "attention_mask") or name.endswith("token_type_ids"):
            more = answer if name == "input_ids" else [int(name == "attention_mask")] * len(answer)
            extended[name] = torch.cat([value, torch.tensor([more])], 1)
    extended.pop("num_soft_tokens_per_image", None)
    return model(**extended).logits[0, length - 1 : -1].log_softmax(1)
