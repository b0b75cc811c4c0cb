"""Listing the models of a running server, and changing them."""

import asyncio
import os
from pathlib import Path
from typing import Any

import click

from bentobelt.cli.client import Json, connect, message
from bentobelt.errors import BentobeltError
from bentobelt.machine import in_words

HEADINGS = ("NAME", "STATE", "MEMORY", "PRECISION", "VERSION", "RUNNING", "WAITING", "CHECKPOINT")
DONE = {"add": "Added", "replace": "Replaced", "remove": "Removed", "load": "Loaded", "unload": "Unloading"}


def show(url: str, key: str | None) -> None:
    async def fetch() -> Json:
        async with connect(url, key) as client:
            return await client.get("/status/models")

    _print(asyncio.run(fetch()))


def change(action: str, url: str, key: str | None, **fields: Any) -> None:
    async def send() -> Json:
        async with connect(url, key) as client:
            reply = await client.post(f"/admin/{action}", fields)
            if reply.status == 404 and (against := (await client.get("/status/models"))["against_changes"]):
                raise BentobeltError(f"the models of {url} cannot be changed: {against}")
        if reply.status in (401, 403):
            raise BentobeltError("this takes the server's admin key: give it with --admin-key or $BENTOBELT_ADMIN_KEY")
        if reply.status != 200:
            raise BentobeltError(message(reply.body))
        return reply.body

    if fields.get("model"):
        fields["model"] = _from_anywhere(fields["model"])
    done = asyncio.run(send())
    _print(done)
    click.echo(f"{DONE[action]} {done['name']}. {done['note']}")


def _from_anywhere(location: str) -> str:
    """A path that exists here is made absolute, since the server runs in another directory."""
    path = Path(location).expanduser()
    return os.path.abspath(path) if path.exists() else location


def _print(listing: Json) -> None:
    rows = [list(HEADINGS)]
    for model in listing["models"]:
        state = model["state"] + (", on demand" if model["on_demand"] else "")
        memory = in_words(model["memory_bytes"]) if model["memory_bytes"] else "-"
        counts = [str(model[field]) for field in ("version", "running", "waiting")]
        rows.append([model["name"], state, memory, model["precision"] or "-", *counts, _checkpoint(model)])
        for name, adapter in model["adapter_states"].items():
            state = "adapter, failed" if adapter["error"] else "adapter"
            rows.append([f"  {name}", state, *[""] * (len(HEADINGS) - 3), _checkpoint(adapter)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    for device in listing["devices"]:
        free = in_words(max(0, device["free_bytes"]))
        click.echo(f"{device['name']}: {free} free of {in_words(device['total_bytes'])}")
    for model in listing["models"]:
        for each in (model, *model["adapter_states"].values()):
            if each["error"]:
                click.echo(each["error"])


def _checkpoint(source: Json) -> str:
    identity = (source["commit"] or source["digest"] or "").removeprefix("sha256:")[:12]
    return f"{source['location'] or '-'} {identity}"
