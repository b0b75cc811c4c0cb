"""The `inspect` command: what a model's config or GGUF header says of how it would run here."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click
import torch

from bentobelt import machine
from bentobelt.checkpoints.model import checkpoint_of, find
from bentobelt.errors import StartupError
from bentobelt.generation.builder import load_options
from bentobelt.generation.engine_runnable import limits_of
from bentobelt.loading.loader import Loader
from bentobelt.machine import in_words
from bentobelt.settings import Settings
from bentobelt.settings.sources import PREFIX

DTYPES = ("auto", "float32", "bfloat16", "int8", "int4")


def report(as_json: bool, flags: dict[str, Any]) -> None:
    given = {name: value for name, value in flags.items() if value is not None}
    if "config" in given:
        os.environ[f"{PREFIX}CONFIG"] = given.pop("config")
    facts = _facts(Settings(**given))
    click.echo(json.dumps(facts, indent=2) if as_json else _in_words(facts))


def _facts(settings: Settings) -> dict[str, Any]:
    model = find(settings.model, settings.task, revision=settings.revision)
    if model.task != "generation":
        raise StartupError(f"{settings.model!r} is a model for {model.task}, and only language models are inspected")
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    if settings.device == "cuda" and not on_gpu:
        raise StartupError("setting device: cuda was asked for, but torch finds no GPU")
    device = torch.device("cuda" if on_gpu else "cpu")
    free = machine.free_on(device.type)
    free = min(free, settings.max_memory or free)
    options = load_options(settings, limits_of(settings, device), device, threads=1)
    loader = Loader(checkpoint_of(model), options)
    dtypes = {}
    for dtype in dict.fromkeys((*DTYPES, settings.dtype)):
        with suppress(StartupError):  # the model cannot be held so
            own = Loader(checkpoint_of(model), replace(options, dtype=dtype))
            context = own.footprint.fitting_context(free)
            dtypes[dtype] = {"held_as": own.precision, "bytes": own.footprint.weight_bytes, "context": context}
            if offload := context and own.footprint.offload(free):
                dtypes[dtype] |= {"cpu_layers": offload.layers, "bytes_in_ram": offload.host_bytes, "cut": str(offload)}
    cache = loader.footprint.cache
    return {
        "model": settings.model,
        "path": loader.probed.path,
        "reason": loader.probed.reason,
        "device": device.type,
        "free_bytes": free,
        "context": loader.context,
        "sees_images": loader.vision is not None,
        "why_no_images": loader.why_no_images or None,
        "cache_bytes_per_token": cache and cache.lasting_token_bytes,
        "cache_bytes_per_sequence": cache and cache.sequence_bytes(loader.context),
        "dtypes": dtypes,
    }


def _in_words(facts: dict[str, Any]) -> str:
    lines = [f"{facts['model']} takes the {facts['path']} path: {facts['reason']}."]
    if facts["sees_images"]:
        lines.append("It sees images, and the sizes below count its vision tower.")
    elif facts["why_no_images"]:
        lines.append(f"It reads only text, since {facts['why_no_images']}.")
    if facts["cache_bytes_per_token"] is None:
        lines.append("On that path, the size of its cache is known only once it is loaded.")
    else:
        token = f"{facts['cache_bytes_per_token'] / 1e3:.1f} kB"
        sequence = facts["cache_bytes_per_sequence"]
        more = f", and {in_words(sequence)} more for each sequence" if sequence else ""
        lines.append(f"Its cache takes {token} for each token{more}.")
    lines.append(
        f"Its context is {facts['context']:,} tokens. {in_words(facts['free_bytes'])} are free on {facts['device']}."
    )
    lines += ["", f"{'dtype':10}{'weights':>10}{'context that fits':>20}   held as"]
    for dtype, own in facts["dtypes"].items():
        context = "unknown" if own["context"] is None else f"{own['context']:,}" if own["context"] else "none"
        lines.append(f"{dtype:10}{in_words(own['bytes']):>10}{context:>20}   {own['held_as']}")
    if cuts := [f"In {dtype}, {own['cut']}." for dtype, own in facts["dtypes"].items() if "cut" in own]:
        lines += ["", *cuts]
    return "\n".join(lines)
