"""A service with side effects. Files in the folder EVENTS are what it has done, and what lets it go on."""

import asyncio
import hashlib
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import bentoml
import fastapi
import numpy as np
import PIL.Image
import pydantic
from bentoml.exceptions import InvalidArgument

import bentobelt

EVENTS = Path(os.environ.get("EVENTS", "."))
app = fastapi.FastAPI()
os.environ.setdefault("FIRST_SEEN_BY", str(bentoml.server_context.worker_index or ""))
if not os.environ["FIRST_SEEN_BY"]:
    del os.environ["FIRST_SEEN_BY"]


def note(name, text=""):
    with (EVENTS / f"{name}.log").open("a") as file:
        file.write(f"{text}\n")


def wait_for(name):
    note(name, os.getpid())
    while not (EVENTS / name).exists():
        time.sleep(0.01)


async def async_wait_for(name):
    note(name, os.getpid())
    while not (EVENTS / name).exists():
        await asyncio.sleep(0.01)


class Written(pydantic.BaseModel):
    path: str

    @pydantic.computed_field
    def text(self) -> str:
        return Path(self.path).read_text()


class Stamp:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def stamped(message):
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-stamp", b"1")]
            await send(message)

        if scope.get("path") == "/record":
            assert bentoml.get_current_service().index
        await self.app(scope, receive, stamped)


@bentobelt.service(workers=int(os.environ.get("WORKERS", 1)), traffic={"timeout": float(os.environ.get("TIMEOUT", 90))})
@bentoml.asgi_app(app, path="/app")
class Ledger:
    def __init__(self):
        if (EVENTS / "broken").exists():
            raise RuntimeError("the model is broken")
        self.index = bentoml.server_context.worker_index
        threading.Thread(target=threading.Event().wait, daemon=False).start()  # which must not hold up a stop

    @bentoml.on_shutdown
    def leave(self):
        note("closed", os.getpid())

    def __is_ready__(self):
        return not (EVENTS / "unready").exists()

    def __metrics__(self, text):
        return f"{text}own_metric {self.index}\n"

    @bentoml.api
    def hold(self, name: str) -> list[int]:
        wait_for(name)
        return [os.getpid(), self.index, bentoml.server_context.worker_index, int(os.environ["FIRST_SEEN_BY"])]

    @bentoml.api
    async def transfer(self, name: str, ctx: bentoml.Context) -> str:
        note(f"{name}-begun")
        while not await ctx.request.is_disconnected():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
        ctx.response.background.add_task(note, f"{name}-after")
        return "done"

    @bentobelt.method(cancellable=True)
    @bentoml.api
    async def search(self, name: str) -> str:
        try:
            await async_wait_for(name)
        except asyncio.CancelledError:
            note(f"{name}-cancelled")
            raise
        return "found"

    @bentoml.api
    async def relay(self, name: str) -> list[str]:
        await async_wait_for(name)
        return await self.to_async.record([name])

    @bentoml.api(batchable=True, max_batch_size=8)
    def record(self, items: list[str]) -> list[str]:
        note("batches", ",".join(item[:20] for item in items))
        if "bad" in items:
            raise InvalidArgument("a bad item")
        if items[0].startswith("wait"):
            wait_for(items[0])
        return [InvalidArgument("an odd item") if item == "odd" else item[:20] for item in items]

    @bentoml.api(batchable=True)
    def write(self, texts: list[str], ctx: bentoml.Context) -> list[Written]:
        note("writes", ",".join(texts))
        if texts[0].startswith("wait"):
            wait_for(texts[0])
        ctx.response.headers["x-user"] = ctx.request.headers["x-user"]
        files = [Path(ctx.temp_dir, text) for text in texts]
        for file in files:
            file.write_text(file.name)
        return [Written(path=str(file)) for file in files]

    @bentoml.api(batchable=True)
    def widths(self, images: list[PIL.Image.Image]) -> list[int]:
        return [image.convert("L").width for image in images]

    @bentoml.api
    def digest(self, file: Path) -> str:
        return hashlib.sha256(file.read_bytes()).hexdigest()

    @bentoml.api
    def shape(self, data: np.ndarray) -> list[int]:
        return list(data.shape)

    @bentoml.api
    def count(self, name: str) -> Iterator[dict]:
        state = {"number": 0}
        try:
            while True:
                yield state
                state["number"] += 1
        finally:
            note(f"{name}-closed")

    @bentoml.api
    async def pause(self, name: str, fails: bool = False) -> AsyncIterator[str]:
        yield "a"
        await async_wait_for(name)
        if fails:
            raise ValueError(name)
        yield "b"

    @bentoml.task
    def job(self, name: str) -> int:
        wait_for(name)
        return os.getpid()

    @app.post("/size")
    async def size(self, request: fastapi.Request):
        size = 0
        async for piece in request.stream():
            size += len(piece)
            note("pieces")
        return size


if os.environ.get("STAMP"):
    Ledger.add_asgi_middleware(Stamp)


@bentobelt.service(replicas=2)
class Apart(bentobelt.Runnable):
    process_replicas = True

    @bentobelt.method
    def hold(self, name: str) -> list[int]:
        wait_for(name)
        return [os.getpid(), bentoml.server_context.worker_index]
