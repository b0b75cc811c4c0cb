"""Becoming a BentoML command."""

import gc
import runpy
import sys

YOUNG_OBJECTS = 100_000  # between two collections. BentoML's imports make that many, and next to no garbage


def run_bentoml(arguments: list[str]) -> None:
    """In this process, which has already imported much that a new one would import again. It ends the process."""
    gc.set_threshold(YOUNG_OBJECTS)
    sys.argv = ["bentoml", *arguments]
    runpy.run_module("bentoml", run_name="__main__")
