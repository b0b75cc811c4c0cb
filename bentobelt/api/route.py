"""One POST route: reading its body, and handing that to the model that it names."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import anyio
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bentobelt.api.body import Body
from bentobelt.api.directory import Directory, Served, Serves
from bentobelt.errors import InvalidRequest, UnknownModel
from bentobelt.generation.validation import parse
from bentobelt.serving.http.replies import error_response

MAX_FORM_FIELDS = 32

Handler = Callable[[Served, Any], Awaitable[Response]]  # from a model and a route's body to its reply


@dataclass(frozen=True)
class PostRoute:
    path: str
    body: type[Body]
    handler: Handler
    serves: Serves
    directory: Directory
    media_type: ClassVar[str] = "application/json"

    async def serve(self, request: Request) -> Response:
        return await self.answer(await request.body())

    async def answer(self, content: bytes | dict[str, Any]) -> Response:
        try:
            body = parse(self.body, content)
            return await self.handler(self._served(body.model), body)
        except Exception as error:
            return error_response(error, self.path)

    def _served(self, name: str | None) -> Served:
        names = []
        for served in self.directory.served(self.serves):
            if not name or served.name == name:
                return served
            names.append(served.name)
        if not names:
            raise UnknownModel(f"no model here is for {self.path}: add one to the setting extra_models", "model")
        raise UnknownModel(f"the model {name!r} is not served at {self.path}, whose models are {names}", "model")


class FormRoute(PostRoute):
    """Its body is a form with one file. A field whose name ends in [] is a list."""

    media_type = "multipart/form-data"

    async def serve(self, request: Request) -> Response:
        if not request.headers.get("content-type", "").startswith(self.media_type):
            return error_response(InvalidRequest(f"the body must be a form with a file, as {self.media_type}"))
        try:
            form = await request.form(max_files=1, max_fields=MAX_FORM_FIELDS)
        except (HTTPException, ValueError) as error:
            return error_response(InvalidRequest(f"the form cannot be read: {getattr(error, 'detail', error)}"))
        lists = {name.removesuffix("[]"): form.getlist(name) for name in form if name.endswith("[]")}
        return _WithForm(
            form, partial(self.answer, {name: form[name] for name in form if not name.endswith("[]")} | lists)
        )


class _WithForm(Response):
    """It keeps the form's file open until a streamed reply has ended."""

    def __init__(self, form: FormData, answer: Callable[[], Awaitable[Response]]) -> None:
        self._form = form
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await (await self._answer())(scope, receive, send)
        finally:
            with anyio.CancelScope(shield=True):
                await self._form.close()
