"""Share one model on one device among many callers, safely and fast. Each name is imported when first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adaptive_batching import Batching as Batching
    from bentobelt.api.app import openai_app as openai_app
    from bentobelt.checkpoints.model import Model as Model
    from bentobelt.errors import BentobeltError as BentobeltError
    from bentobelt.errors import InvalidRequest as InvalidRequest
    from bentobelt.errors import Overloaded as Overloaded
    from bentobelt.errors import StartupError as StartupError
    from bentobelt.errors import Unavailable as Unavailable
    from bentobelt.generation.catalog import configured_models as configured_models
    from bentobelt.generation.llm import LLM as LLM
    from bentobelt.generation.runnable import LanguageModel as LanguageModel
    from bentobelt.generation.runnable import TextToTextModel as TextToTextModel
    from bentobelt.generation.speech.runnable import SpeechModel as SpeechModel
    from bentobelt.generation.speech.transcripts import Transcript as Transcript
    from bentobelt.generation.speech.windows import SpeechWindows as SpeechWindows
    from bentobelt.image_files import read_image as read_image
    from bentobelt.loading.acceleration import accelerate as accelerate
    from bentobelt.runtime.calls.callbacks import stream_callbacks as stream_callbacks
    from bentobelt.runtime.calls.pipelines import fan_out as fan_out
    from bentobelt.runtime.runnable import Runnable as Runnable
    from bentobelt.runtime.runnable import method as method
    from bentobelt.runtime.runner import Runner as Runner
    from bentobelt.serving.bentoml.image import project_image as project_image
    from bentobelt.serving.ray_serve import ray_app as ray_app
    from bentobelt.serving.service import service as service
    from bentobelt.settings import Settings as Settings

_HOMES = {
    "accelerate": "bentobelt.loading.acceleration",
    "read_image": "bentobelt.image_files",
    "Batching": "adaptive_batching",
    "openai_app": "bentobelt.api.app",
    "BentobeltError": "bentobelt.errors",
    "InvalidRequest": "bentobelt.errors",
    "Overloaded": "bentobelt.errors",
    "StartupError": "bentobelt.errors",
    "Unavailable": "bentobelt.errors",
    "configured_models": "bentobelt.generation.catalog",
    "LLM": "bentobelt.generation.llm",
    "LanguageModel": "bentobelt.generation.runnable",
    "TextToTextModel": "bentobelt.generation.runnable",
    "SpeechModel": "bentobelt.generation.speech.runnable",
    "SpeechWindows": "bentobelt.generation.speech.windows",
    "Transcript": "bentobelt.generation.speech.transcripts",
    "Model": "bentobelt.checkpoints.model",
    "stream_callbacks": "bentobelt.runtime.calls.callbacks",
    "fan_out": "bentobelt.runtime.calls.pipelines",
    "project_image": "bentobelt.serving.bentoml.image",
    "ray_app": "bentobelt.serving.ray_serve",
    "Runnable": "bentobelt.runtime.runnable",
    "method": "bentobelt.runtime.runnable",
    "Runner": "bentobelt.runtime.runner",
    "service": "bentobelt.serving.service",
    "Settings": "bentobelt.settings",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bentobelt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
