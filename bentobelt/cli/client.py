"""Talking to an OpenAI-compatible server."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import aiohttp

from bentobelt.errors import BentobeltError, Unavailable, brief

Json = dict[str, Any]


class Reply(NamedTuple):
    status: int
    request_id: str
    body: Json


class Delta(NamedTuple):
    """What one event of a stream adds."""

    text: str
    reasoning: str
    usage: Json | None


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url

    async def get(self, route: str) -> Json:
        async with self._session.get(self._url + route) as reply:
            await _check(reply)
            return dict(await reply.json(content_type=None))

    async def models(self) -> list[str]:
        listing = await self.get("/v1/models")
        return [str(model["id"]) for model in listing["data"]]

    async def first_model(self) -> str:
        models = await self.models()
        if not models:
            raise BentobeltError("the server has no models")
        return models[0]

    async def post(self, route: str, body: Json) -> Reply:
        async with self._session.post(self._url + route, json=body) as reply:
            return Reply(reply.status, reply.headers.get("x-request-id", ""), await _body(reply))

    async def stream(self, route: str, body: Json) -> AsyncIterator[Delta]:
        async with self._session.post(self._url + route, json=body | {"stream": True}) as reply:
            await _check(reply)
            async for line in reply.content:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    continue
                event = json.loads(data)
                if "error" in event:
                    raise BentobeltError(f"the stream failed: {message(event)}")
                yield _delta(event)


def _delta(event: Json) -> Delta:
    """Of a completion's event, or of a chat's."""
    choice = event["choices"][0] if event.get("choices") else {}
    delta = choice.get("delta", {})
    text = choice.get("text") or delta.get("content") or ""
    return Delta(text, delta.get("reasoning_content") or "", event.get("usage"))


@asynccontextmanager
async def connect(url: str, api_key: str | None) -> AsyncIterator[Client]:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    timeout = aiohttp.ClientTimeout(sock_connect=30)
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    try:
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as session:
            yield Client(session, _root(url))
    except aiohttp.ClientError as error:
        raise Unavailable(f"no answer from {url}: {brief(error)}") from None


def _root(url: str) -> str:
    if "://" not in url:
        url = f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")


async def _body(reply: aiohttp.ClientResponse) -> Json:
    text = await reply.text(errors="replace")
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        return {"error": {"message": text[:300]}}


async def _check(reply: aiohttp.ClientResponse) -> None:
    if reply.status == 401:
        raise BentobeltError("the server answered 401: give it a valid key, with --api-key or $OPENAI_API_KEY")
    if reply.status != 200:
        raise BentobeltError(f"the server answered {reply.status}: {message(await _body(reply))}")


def message(body: Json) -> Any:
    """What an error's body says, in OpenAI's shape or in another server's."""
    error = body.get("error", body)
    return error.get("message", error) if isinstance(error, dict) else error
