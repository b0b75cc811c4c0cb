"""What BentoML's decorators leave on a class. It exports no names to find them by."""

import inspect
from typing import Any, Literal

APP_LISTS = ("__bentoml_mounted_apps__", "__bentoml_gradio_apps__")
MODEL_TYPES = ("BentoModel", "HuggingFaceModel", "Model")


def is_api(member: Any) -> bool:
    return type(member).__name__ == "APIMethod"


def is_legacy(member: Any) -> bool:
    return type(member).__name__ == "RunnableMethod"


def hook_names(owner: type, moment: Literal["startup", "shutdown", "deployment"]) -> list[str]:
    """Of the members that `bentoml.on_startup` or its like has marked, in the order in which BentoML runs them."""
    mark = f"__bentoml_{moment}_hook__"
    return [name for name in dir(owner) if getattr(getattr(owner, name, None), mark, None) is True]


def dependency_names(owner: type) -> list[str]:
    return [name for name, kind in _member_types(owner).items() if kind.__name__ == "Dependency"]


def model_names(owner: type) -> list[str]:
    kinds = _member_types(owner)
    return [name for name, kind in kinds.items() if kind.__name__ in MODEL_TYPES and "bentoml" in kind.__module__]


def _member_types(owner: type) -> dict[str, type]:
    return {name: type(inspect.getattr_static(owner, name, None)) for name in dir(owner)}
