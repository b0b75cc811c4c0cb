from pathlib import Path
from typing import Annotated

import bentoml
import numpy as np
import pandas as pd
import PIL.Image
import pydantic
from bentoml.validators import DType

import bentobelt
from bentobelt.serving.bentoml.class_service.routing import batched_in_front


class Item(pydantic.BaseModel):
    text: str = pydantic.Field(max_length=9)
    tags: list[str] = pydantic.Field(default_factory=list)


class Checked(Item):
    @pydantic.field_validator("text")
    @classmethod
    def known(cls, text):
        return text


class Priced(Item):
    @pydantic.computed_field
    def price(self) -> int:
        return 1


def test_only_a_method_whose_requests_run_no_other_code_of_the_users_is_batched_in_front():
    batchable = bentoml.api(batchable=True)

    @bentobelt.service
    class Shop:
        @batchable
        def texts(self, rows: list[str]) -> np.ndarray: ...
        @batchable
        def arrays(self, rows: Annotated[np.ndarray, DType("float32")]) -> list[Item]: ...
        @batchable
        def frames(self, rows: pd.DataFrame) -> pd.DataFrame: ...
        @batchable
        def images(self, rows: list[PIL.Image.Image]) -> list[str]: ...
        @batchable
        def files(self, rows: list[Path]) -> list[dict]: ...
        @batchable
        def items(self, rows: list[Item]): ...

        @batchable
        def checked(self, rows: list[Checked]) -> list[int]: ...
        @batchable
        def annotated(self, rows: list[Annotated[str, pydantic.AfterValidator(lambda text: text)]]) -> list[int]: ...
        @batchable
        def priced(self, rows: list[str]) -> list[Priced]: ...
        @batchable
        def with_ctx(self, rows: list[str], ctx: bentoml.Context) -> list[int]: ...
        @batchable
        def by_service(self, rows: list[str]) -> list[str]:
            return [Shop.context.temp_dir]

        @bentoml.task(batchable=True)
        def task(self, rows: list[str]) -> list[int]: ...
        @bentoml.api
        def unbatched(self, rows: list[str]) -> list[int]: ...

    (served,) = Shop.lifecycle.group.served_models
    plain = {"texts", "arrays", "frames", "images", "files", "items"}
    assert batched_in_front(Shop, served.spec.methods, has_middleware=False) == plain
    assert not batched_in_front(Shop, served.spec.methods, has_middleware=True)
