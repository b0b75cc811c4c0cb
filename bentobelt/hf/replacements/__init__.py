"""Modules that replace those of any torch model, and multiply with our kernels."""

from collections.abc import Callable, Iterator

from torch import nn

ReplacementFor = Callable[[str, nn.Module], nn.Module]  # by its name. It returns the module itself to leave it


def replace_modules(model: nn.Module, replacement_for: ReplacementFor) -> list[str]:
    """From the top down, and not within a replacement. Returns their names. A module in several places gets one."""
    return list(_replace_within(model, "", replacement_for, {}))


def _replace_within(
    parent: nn.Module, prefix: str, replacement_for: ReplacementFor, known: dict[nn.Module, nn.Module]
) -> Iterator[str]:
    for name, child in [(name, child) for name, child in parent._modules.items() if child is not None]:
        if child not in known:
            known[child] = replacement_for(prefix + name, child)
            if known[child] is child:
                yield from _replace_within(child, f"{prefix}{name}.", replacement_for, known)
        if known[child] is not child:
            parent.register_module(name, known[child].train(child.training))
            yield prefix + name
