"""A conversation in the terminal. Reasoning goes to stderr."""

import asyncio
import re
import sys

import click

from bentobelt.cli.client import Json, connect

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal


def talk(url: str, model: str | None, system: str | None, max_tokens: int | None, api_key: str | None) -> None:
    async def answer(messages: list[Json]) -> str:
        whole = ""
        async with connect(url, api_key) as client:
            body: Json = {"model": model or await client.first_model(), "messages": messages, "max_tokens": max_tokens}
            has_reasoned = False
            async for delta in client.stream("/v1/chat/completions", body):
                if delta.reasoning:
                    click.secho(CONTROLS.sub("", delta.reasoning), nl=False, err=True, dim=True)
                    has_reasoned = True
                if delta.text and has_reasoned and not whole:
                    click.echo(err=True)
                click.echo(CONTROLS.sub("", delta.text), nl=False)
                whole += delta.text
        click.echo()
        return whole

    messages = [{"role": "system", "content": system}] if system else []
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line:
            messages.append({"role": "user", "content": line})
            messages.append({"role": "assistant", "content": asyncio.run(answer(messages))})
