"""Talking to an OpenAI-compatible server."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from bentobelt.errors import BentobeltError, Unavailable, brief

Json = dict[str, Any]


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    async def models(self) -> list[str]:
        async with self._session.get(f"{self._url}/v1/models") as reply:
            await _check(reply)
            return [str(each["id"]) for each in (await reply.json(content_type=None))["data"]]

    async def first_model(self) -> str:
        return (await self.models())[0]

    async def post(self, route: str, body: Json) -> tuple[int, str, Json]:
        """The status, the request's id and the reply."""
        async with self._session.post(self._url + route, json=body) as reply:
            return reply.status, reply.headers.get("x-request-id", ""), await _body(reply)

    async def stream(self, route: str, body: Json) -> AsyncIterator[tuple[str, Json]]:
        """Each event, with the text that it adds."""
        async with self._session.post(self._url + route, json=body | {"stream": True}) as reply:
            await _check(reply)
            async for line in reply.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    event = json.loads(data)
                    if "error" in event:
                        raise BentobeltError(f"the stream failed: {message(event)}")
                    choice = (event.get("choices") or [{}])[0]
                    yield choice.get("text") or choice.get("delta", {}).get("content") or "", event


@asynccontextmanager
async def connect(url: str, api_key: str | None) -> AsyncIterator[Client]:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    timeout, connector = aiohttp.ClientTimeout(sock_connect=30), aiohttp.TCPConnector(limit=0, force_close=True)
    try:
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as session:
            yield Client(session, (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"))
    except aiohttp.ClientError as error:
        raise Unavailable(f"no answer from {url}: {brief(error)}") from None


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
    error = body.get("error", body)
    return error.get("message", error) if isinstance(error, dict) else error
