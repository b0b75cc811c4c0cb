"""Draft heads (MTP) for tiny models, made of transformers' own layers, and saved as their publishers save them."""

import copy
import re

import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.loading.architectures import ARCHITECTURES

QWEN_NAMES = {
    r"^enorm": "mtp.pre_fc_norm_embedding",
    r"^hnorm": "mtp.pre_fc_norm_hidden",
    r"^eh_proj": "mtp.fc",
    r"^norm": "mtp.norm",
    r"^layers": "mtp.layers",
}
DEEPSEEK_NAMES = {r"^norm": "shared_head.norm", r"^layers\.0\.": "", r"^": "model.layers.2."}
NEMOTRON_NAMES = {r"^(enorm|hnorm|eh_proj)": r"layers.0.\1", r"^norm": "layers.1.final_layernorm", r"^": "mtp."}
FAMILIES = {  # the config's key, the model's layers that the head's are like, and its names
    "qwen3_5_text": ("mtp_num_hidden_layers", [1], QWEN_NAMES),
    "qwen3_5_moe_text": ("mtp_num_hidden_layers", [1], QWEN_NAMES),
    "qwen3_next": (None, [1], QWEN_NAMES),
    "deepseek_v3": ("num_nextn_predict_layers", [1], DEEPSEEK_NAMES),
    "glm4_moe_lite": ("num_nextn_predict_layers", [1], DEEPSEEK_NAMES),
    "nemotron_h": ("num_nextn_predict_layers", [2, 1], NEMOTRON_NAMES),
}


class WithHead(torch.nn.Module):
    def __init__(self, kind, **changes):
        super().__init__()
        key, like, self.names = FAMILIES[kind]
        self.model = tiny.build(kind, **ARCHITECTURES[kind][1] | ({key: 1} if key else {}) | changes)
        base = self.model.model
        norm = base.norm_f if kind == "nemotron_h" else base.norm
        width = self.model.config.hidden_size
        parts = {name: copy.deepcopy(norm) for name in ("enorm", "hnorm", "norm")}
        parts["eh_proj"] = torch.nn.Linear(2 * width, width, bias=False)
        parts["layers"] = torch.nn.ModuleList(copy.deepcopy(base.layers[index]) for index in like)
        self.head = torch.nn.ModuleDict(parts).requires_grad_(False)
        for weight in self.head.parameters():
            weight += torch.randn_like(weight) * 0.1

    def hidden(self, tokens):
        return self.model.model(tokens, use_cache=False).last_hidden_state

    def drafted(self, tokens, before):
        """The head's hidden states, from each token and the hidden state before it."""
        head = self.head
        x = head.eh_proj(torch.cat([head.enorm(self.model.get_input_embeddings()(tokens)), head.hnorm(before)], -1))
        length = tokens.shape[1]
        given = {"attention_mask": torch.full((1, 1, length, length), -torch.inf).triu(1)}
        if rotary := getattr(self.model.model, "rotary_emb", None):
            positions = torch.arange(length)[None]
            given["position_embeddings"] = rotary(
                x, positions.expand(3, 1, -1) if "qwen3_5" in self.kind else positions
            )
        for layer in head.layers:
            x = layer(x, **given)
        return head.norm(x)

    @property
    def kind(self):
        return self.model.config.model_type

    def head_weights(self):
        weights = {}
        for name, weight in self.head.state_dict().items():
            for pattern, replacement in self.names.items():
                name = re.sub(pattern, replacement, name)
            weights[name] = weight
        return weights

    def save(self, folder, change=lambda weights: weights):
        file = tiny.save(self.model, folder) / "model.safetensors"
        save_file(load_file(file) | change(self.head_weights()), file, {"format": "pt"})
        return folder


def shifted(hidden):
    """The first token has none before it."""
    return torch.nn.functional.pad(hidden[:, :-1], (0, 0, 1, 0))
