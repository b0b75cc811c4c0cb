"""Services of the shapes in BentoML's manual. DECORATOR names the package whose `service` they get."""

import asyncio
import importlib
import os
from collections.abc import AsyncGenerator, Generator
from pathlib import Path
from typing import Annotated

import bentoml
import fastapi
import numpy as np
import pandas as pd
import PIL.Image
import pydantic
from bentoml.exceptions import InvalidArgument
from bentoml.validators import ContentType, DataframeSchema

service = importlib.import_module(os.environ["DECORATOR"]).service
app = fastapi.FastAPI()
CORS = {"enabled": True, "access_control_allow_origins": ["http://a.test"], "access_control_allow_methods": ["POST"]}


class Order(pydantic.BaseModel):
    item: str
    count: int = 1


@service(workers=2, traffic={"timeout": 90})
class Scaler:
    """Arrays and frames, with a model from the store."""

    stored = bentoml.models.BentoModel("factor:latest")

    def __init__(self):
        self.factor = float(Path(self.stored.path_of("factor.txt")).read_text())

    @bentoml.api(batchable=True, max_batch_size=4)
    def scale(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.factor

    @bentoml.api
    def total(self, frame: Annotated[pd.DataFrame, DataframeSchema(orient="records")]) -> float:
        return float(frame["x"].sum())

    @bentoml.api
    async def nested(self, text: str) -> str:
        return text[:3]


@service(
    http={"cors": CORS},
    image=bentoml.images.Image(lock_python_packages=False).python_packages("fastapi", "pandas", "pillow"),
)
@bentoml.asgi_app(app, path="/")
class Shop:
    """Texts, files, streams, tasks, hooks, an app and a dependency."""

    scaler = bentoml.depends(Scaler)

    def __init__(self):
        self.greeting = "unset"
        self.loop = asyncio.get_running_loop()

    @bentoml.on_startup
    async def open(self):
        self.greeting = "hello"

    @bentoml.on_shutdown
    def close(self):
        print("the shop has closed", flush=True)

    @bentoml.api(batchable=True, max_batch_size=8, max_latency_ms=10_000)
    def shout(self, texts: list[str]) -> list[str]:
        return [text.upper() for text in texts]

    @bentoml.api(route="/v1/orders", input_spec=Order)
    def order(self, **fields) -> Order:
        if fields["count"] < 0:
            raise InvalidArgument("count is negative")
        return Order(item=fields["item"], count=12 // fields["count"])

    @bentoml.api
    def greet(self, ctx: bentoml.Context, name: str = pydantic.Field(default="you")) -> str:
        ctx.response.status_code = 201
        ctx.response.headers["x-seen"] = ctx.request.headers.get("x-mark", "nothing")
        return f"{asyncio.run(asyncio.sleep(0, self.greeting))} {name}"

    @bentoml.api
    def shrink(self, image: PIL.Image.Image, ctx: bentoml.Context) -> Annotated[Path, ContentType("image/png")]:
        file = Path(ctx.temp_dir, "small.png")
        image.reduce(8).save(file)
        return file

    @bentoml.api
    def spell(self, word: str) -> Generator[str, None, None]:
        for letter in word:
            yield f"data: {letter}\n\n"

    @bentoml.api
    async def count(self, stop: int) -> AsyncGenerator[str, None]:
        assert asyncio.get_running_loop() is self.loop
        for number in range(stop):
            yield (await self.to_async.shout([f"n{number}"]))[0]

    @bentoml.task
    def report(self, numbers: list[float]) -> list[float]:
        return self.scaler.scale(np.array(numbers)).tolist()

    @bentoml.api
    async def relay(self, depth: int) -> str:
        return await self.scaler.to_async.nested("[" * depth)

    @bentoml.api
    def own(self) -> list[str]:
        return self.shout(["own"])

    @app.get("/health")
    def health(self):
        return {"greeting": self.greeting}

    @app.websocket("/echo")
    async def echo(self, socket: fastapi.WebSocket):
        await socket.accept()
        await socket.send_text(f"{self.greeting} {await socket.receive_text()}")
        await socket.close()
