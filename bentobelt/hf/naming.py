"""Under which name a checkpoint keeps each weight of a transformers model."""

import re
from typing import Any

import torch
from transformers import MergeModulelist, WeightConverter
from transformers.conversion_mapping import get_model_conversion_mapping

from bentobelt.checkpoints.weights import Weights


def stored_names(model: Any, weights: Weights) -> dict[str, str]:
    """From the model's names to those of `weights`. Experts that are stored apart are as if in a list of modules.

    A weight that transformers would reshape or convert in any other way is left out.
    """
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    conversions = [each for each in transforms if isinstance(each, WeightConverter) and not _stacks_experts(each)]
    modules = dict(model.named_modules(remove_duplicate=False))
    own_names = model.state_dict().keys()

    def is_own(name: str) -> bool:
        expert = re.fullmatch(r"(.+)\.\d+\.\w+\.weight", name)
        return name in own_names or bool(expert and hasattr(modules.get(expert[1]), "down_proj"))

    prefix = f"{model.base_model_prefix}."
    names = {}
    for stored_name in sorted(weights.keys()):
        renamed = _renamed(stored_name, renamings)
        if any(conversion.rename_source_key(renamed)[1] for conversion in conversions):
            continue
        spellings = (renamed, prefix + renamed, renamed.removeprefix(prefix), stored_name)
        own_name = next(filter(is_own, spellings), None)
        if own_name:
            names[own_name] = stored_name
    return _with_ties(names, model.all_tied_weights_keys, weights)


def _with_ties(names: dict[str, str], ties: dict[str, str], weights: Weights) -> dict[str, str]:
    """Either of a tied pair serves for both. If both are stored and they differ, each is used, as in transformers."""
    names = dict(names)
    for target, origin in ties.items():
        if target in names:
            names.setdefault(origin, names[target])
    for target, origin in ties.items():
        if origin in names and (target not in names or _are_equal(names[target], names[origin], weights)):
            names[target] = names[origin]
    return names


def _are_equal(first_name: str, second_name: str, weights: Weights) -> bool:
    if first_name == second_name:
        return True
    first = weights.get(first_name)
    second = weights.get(second_name)
    return isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and first.equal(second)


def _stacks_experts(converter: Any) -> bool:
    return isinstance(converter.operations[0], MergeModulelist)


def _renamed(name: str, renamings: list[Any]) -> str:
    for renaming in renamings:
        name, _ = renaming.rename_source_key(name)
    return name
