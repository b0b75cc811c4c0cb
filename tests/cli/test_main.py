from importlib.metadata import version

import pytest

from tests.cli.commands import run

pytestmark = pytest.mark.slow


def test_the_commands_appear_under_bentoml_belt():
    for listing in (run("--help").stdout, run("belt", "--help", program="bentoml").stdout):
        assert all(f"  {command} " in listing for command in ("serve", "chat", "batch", "bench", "init", "models"))
    assert run("--version").stdout == f"bentobelt {version('bentobelt')}\n"
    assert "--max-running" in run("belt", "serve", "--help", program="bentoml").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve /no/such", "not a folder"),
        ("serve --max-running 0", "max_running"),
        ("init .", "not empty"),
        ("serve own:Service", "bentoml serve"),
        ("serve own.py", "bentoml serve"),
    ],
)
def test_a_mistake_is_one_line(arguments, message):
    done = run(*arguments.split())
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (1, True)
