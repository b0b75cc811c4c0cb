import pytest

from tests.cli.commands import run

pytestmark = pytest.mark.slow


def test_chat_answers_each_line(server):
    done = run("chat", "--url", server.url, "--max-tokens", 4, input="Hello\n\nAgain\n")
    assert (done.returncode, len(done.stdout.splitlines()) >= 2) == (0, True)
