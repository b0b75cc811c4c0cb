"""Random LoRA adapters, made and saved by PEFT."""

import copy

import torch

from bentobelt.checkpoints.adapters import AdapterFiles


def adapted(model, folder, seed=0, base=None, **config):
    """PEFT's model, whose adapter is saved in `folder`."""
    import peft

    torch.manual_seed(seed)
    config = {"r": 6, "lora_alpha": 9, "target_modules": "all-linear"} | config
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config)).eval().requires_grad_(False)
    for name, weight in tuned.named_parameters():
        if "lora_" in name:
            weight.normal_(std=0.3 / config["r"] ** 0.5)
    tuned.peft_config["default"].base_model_name_or_path = base
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def updates(folder):
    return AdapterFiles.find("adapter", str(folder)).read().updates
