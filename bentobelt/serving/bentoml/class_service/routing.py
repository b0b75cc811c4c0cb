"""Which lane of the server's process a request takes to a worker."""

import inspect
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from bentobelt.runtime.declaration import Method

WHOLE = "/whole"  # after a batched method's name: its requests that a worker is to parse and batch
TASK = "/task"
OTHER = "other/routes"  # apps, pages, probes, and questions about tasks
METRICS = "other/metrics"
LIBRARIES = ("builtins", "pydantic", "pydantic_core", "bentoml", "_bentoml_sdk")


async def _in_worker(*_: Any) -> None:
    """Each worker has its own function for a lane."""


def batched_in_front(service: Any, methods: Mapping[str, Method], has_middleware: bool) -> set[str]:
    """Those whose requests need no code of the user's but the method. Any other may count on a worker's state."""
    if has_middleware:
        return set()
    return {name for name, api in service.apis.items() if methods[name].batch and not _needs_worker(api)}


def _needs_worker(api: Any) -> bool:
    code = getattr(inspect.unwrap(api.func), "__code__", None)
    reads_context = api.ctx_param or not {"context", "Context"}.isdisjoint(code.co_names if code else ())
    specs = (api.input_spec, api.output_spec)
    return bool(reads_context or api.is_task or any(_runs_users_code(each.__pydantic_core_schema__) for each in specs))


def _runs_users_code(schema: Any) -> bool:
    """Whether a schema of pydantic's has a validator, a serializer or the like that is not a library's own."""
    if isinstance(schema, list | tuple):
        return any(map(_runs_users_code, schema))
    if not isinstance(schema, dict):
        return False
    if any(schema.get(key) for key in ("post_init", "computed_fields")):
        return True
    functions = [schema[key] for key in ("function", "default_factory") if callable(schema.get(key))]
    if schema.get("custom_init") is True:
        functions.append(schema["cls"].__init__)
    modules = [getattr(getattr(each, "func", each), "__module__", None) or "" for each in functions]
    if any(module.partition(".")[0] not in LIBRARIES for module in modules):
        return True
    return any(_runs_users_code(value) for key, value in schema.items() if key != "default")


def request_lane(name: str, method: Method) -> str:
    return name + WHOLE if method.batch else name


def front_lanes(methods: Mapping[str, Method], batched: Set[str], max_waiting: int) -> dict[str, Method]:
    """All but the `batched` take whole requests."""
    lanes = {OTHER: Method(_in_worker, max_waiting), METRICS: Method(_in_worker, max_waiting)}
    for name, method in methods.items():
        if not method.route:
            continue
        whole = Method(_in_worker, method.concurrency, shares_threads=method.shares_threads)
        if name in batched:
            lanes[name] = method
        if method.batch:  # one batch runs while the next fills
            whole = Method(_in_worker, (method.concurrency + 1) * method.batch.max_size)
        lanes[request_lane(name, method)] = whole
        if method.api and method.api.is_task:
            shares_threads: Any = method.shares_threads and "after_reply"
            lanes[name + TASK] = replace(whole, concurrency=max_waiting, shares_threads=shares_threads)
    return lanes
