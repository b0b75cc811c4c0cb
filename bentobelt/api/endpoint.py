"""One POST route: reading its body, and handing that to the model that it names."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from bentobelt.api.body import Body
from bentobelt.errors import InvalidRequest, UnknownModel
from bentobelt.generation.validation import parse
from bentobelt.serving.bodies import is_checked_as_json
from bentobelt.serving.replies import error_response

MAX_FORM_FIELDS = 32

Handler = Callable[[Any], Awaitable[Response]]  # from a route's body to its reply


@dataclass(frozen=True)
class Endpoint:
    path: str
    body: type[Body]
    handlers: dict[str, Handler]  # by model name; the first is the default
    media_type: ClassVar[str] = "application/json"

    async def serve(self, request: Request) -> Response:
        if not is_checked_as_json(self.path, request.headers):
            return error_response(InvalidRequest("the body must be JSON, and not an upload"))
        return await self.answer(await request.body())

    async def answer(self, content: bytes | dict[str, Any]) -> Response:
        try:
            body = parse(self.body, content)
            return await self._handler(body.model)(body)
        except Exception as error:
            return error_response(error, self.path)

    def _handler(self, model: str | None) -> Handler:
        if not self.handlers:
            raise UnknownModel(f"no model here is for {self.path}: add one to the setting extra_models", "model")
        if not model:
            return next(iter(self.handlers.values()))
        if model not in self.handlers:
            served = ", ".join(self.handlers)
            raise UnknownModel(f"the model {model!r} is not served at {self.path}, only {served}", "model")
        return self.handlers[model]


class FormEndpoint(Endpoint):
    """Its body is a form with one file. A field whose name ends in [] is a list."""

    media_type = "multipart/form-data"

    async def serve(self, request: Request) -> Response:
        if not request.headers.get("content-type", "").startswith(self.media_type):
            return error_response(InvalidRequest(f"the body must be a form with a file, as {self.media_type}"))
        try:
            async with request.form(max_files=1, max_fields=MAX_FORM_FIELDS) as form:
                lists = {name.removesuffix("[]"): form.getlist(name) for name in form if name.endswith("[]")}
                return await self.answer({name: form[name] for name in form if not name.endswith("[]")} | lists)
        except (HTTPException, ValueError) as error:
            return error_response(InvalidRequest(f"the form cannot be read: {getattr(error, 'detail', error)}"))
