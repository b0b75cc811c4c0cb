"""Today's surface holds all of the release's. The files in ead571f/ are that commit's own: never regenerate them."""

import json
import re
from pathlib import Path

import pytest

from tests.names import SMOLLM
from tests.released import surface

RELEASE = Path(__file__).parent / "ead571f"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
RENAMED = {"stir": "wake"}  # which no page for users showed. CHANGELOG.md has each


def released(name):
    text = (RELEASE / f"{name}.json").read_text("utf-8")
    for old, new in RENAMED.items():
        text = re.sub(rf'(?<=[."]){old}"', f'{new}"', text)
    return json.loads(text)


def losses(then, today, path=""):
    """A mapping may gain keys and a list may gain members. Nothing else may change."""
    if isinstance(then, dict) and isinstance(today, dict):
        for key in then:
            if key in today:
                yield from losses(then[key], today[key], f"{path}/{key}")
            else:
                yield f"{path}/{key} is gone"
    elif isinstance(then, list) and isinstance(today, list):
        yield from (f"{path} lacks {member!r}" for member in then if member not in today)
    elif then != today:
        yield f"{path} was {then!r}, and is {today!r}"


def broken_calls(then, today):
    """An argument may be added if it is optional, and comes after those that could be given by position."""
    by_name = {argument["name"]: argument for argument in today}
    for position, argument in enumerate(then):
        if by_name.pop(argument["name"], None) != argument:
            yield f"{argument} is gone or changed"
        elif argument["kind"] in (*POSITIONAL, "VAR_POSITIONAL") and today.index(argument) != position:
            yield f"{argument['name']} has moved"
    for name, added in by_name.items():
        if "default" not in added and not added["kind"].startswith("VAR_"):
            yield f"{name} is new and required"


def test_every_call_that_was_valid_still_is():
    today = surface.signatures()
    problems = []
    for name, arguments in released("signatures").items():
        if name in today:
            problems += [f"{name}: {problem}" for problem in broken_calls(arguments, today[name])]
        else:
            problems.append(f"{name} is gone")
    assert problems == []


@pytest.mark.parametrize("part", ["attributes", "result_fields", "errors", "settings", "commands"])
def test_nothing_is_lost_of(part):
    assert list(losses(released(part), getattr(surface, part)())) == []


def test_every_metric_has_the_labels_that_it_had(server):
    today = surface.metrics(server.url)
    assert {name: today.get(name) for name in released("metrics")} == released("metrics")


def test_every_route_takes_the_fields_that_it_took(server):
    today = surface.routes(server.url, SMOLLM)
    assert list(losses(released("routes"), today)) == []
    for route, fields in released("routes").items():
        assert [name for name in today[route].keys() - fields.keys() if today[route][name]["required"]] == []


@pytest.mark.parametrize(
    ("changed", "is_broken"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, new=0, *, newer=0, c=2: 0, False),
        (lambda renamed, b=1, *, c=2: 0, True),
        (lambda a, new=0, b=1, *, c=2: 0, True),
        (lambda a, b=9, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=1, *, c=2, new: 0, True),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(changed, is_broken):
    then = surface.arguments(lambda a, b=1, *, c=2: 0)
    assert any(broken_calls(then, surface.arguments(changed))) == is_broken
