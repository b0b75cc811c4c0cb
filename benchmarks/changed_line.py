"""BentoML services with only their decorator changed, beside stock BentoML with as many workers."""

import argparse
import functools
import io
import random
from typing import Any

import aiohttp
import PIL.Image

from benchmarks import batching, ceiling, servers


@functools.cache
def photograph() -> bytes:
    file = io.BytesIO()
    PIL.Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50).convert("RGB").save(file, "JPEG")
    return file.getvalue()


def upload(_: random.Random) -> dict[str, Any]:
    form = aiohttp.FormData()
    form.add_field("images", photograph(), filename="a.jpg", content_type="image/jpeg")
    return {"data": form}


CASES = {  # a request's body, and the numbers of clients
    "MiniLM": (batching.one_text, (1, 64)),
    "ResNet": (upload, (1, 64)),
    "Python": (batching.one_text, (1, 3, 64)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2])
    options = parser.parse_args()
    print(ceiling.cpu())
    for name in options.services:
        body, crowds = CASES[name]
        target = f"benchmarks.decorated_services:{name}"
        for workers in options.workers:
            with (
                servers.bentoml(target, DECORATOR="bentobelt", WORKERS=workers) as ours,
                servers.bentoml(target, DECORATOR="bentoml", WORKERS=workers) as stock,
            ):
                for clients in crowds:
                    figures = batching.compare(ours, stock, clients, body)
                    print(f"{name}, {workers} workers, {clients} clients: {figures}", flush=True)


if __name__ == "__main__":
    main()
