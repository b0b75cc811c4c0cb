"""Calling, from kernels, the tiles, which are compiled apart. Every argument is an int64, and sizes are in bytes."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


class TileArguments(NamedTuple):
    rows: int
    inputs: int
    factors: int
    panel: int
    blocks: int
    steps: int
    chunks: int
    ahead: int  # where prefetching starts
    pace: int  # and how far it moves for each chunk
    out: int
    out_stride: int
    add: int  # unless 0, the products are added to what is there


class LookupArguments(NamedTuple):
    panel: int
    blocks: int
    steps: int
    chunks: int
    column_scales: int
    column: int
    out: int


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """`arguments` is a tuple. Any tuple within it is spread."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def spread(value: Any, kind: Any) -> list[Any]:
            if not isinstance(kind, types.BaseTuple):
                return [context.cast(builder, value, kind, types.int64)]
            members = zip(cgutils.unpack_tuple(builder, value), kind, strict=True)
            return [word for member in members for word in spread(*member)]

        words = spread(values[1], signature.args[1])
        function = ir.FunctionType(ir.VoidType(), [word.type for word in words])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), words)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), emit
