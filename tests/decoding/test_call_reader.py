import json
import random

import pytest

from bentobelt.decoding.call_reader import CallPiece, CallReader
from bentobelt.decoding.tools import GENERIC


@pytest.mark.parametrize("seed", range(20))
def test_calls_read_the_same_however_the_text_is_cut(seed):
    calls = [("one", {"a": '}\\"</tool_call>', "b": [{}]}), ("two", {})]
    text, chance = "a <tool b" + GENERIC.write(calls), random.Random(seed)
    cuts, reader = sorted(chance.choices(range(len(text)), k=30)), CallReader(GENERIC, after_prose=True)
    pieces = [
        piece
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True)
        for piece in reader.add(text[start:stop], last=stop is None)
    ]
    parts = [piece for piece in pieces if isinstance(piece, CallPiece)]
    assert "".join(piece for piece in pieces if isinstance(piece, str)) == "a <tool b"
    assert [part.name for part in parts if part.name] == ["one", "two"]
    assert [json.loads("".join(part.arguments for part in parts if part.index == index)) for index in (0, 1)] == [
        each for _, each in calls
    ]
