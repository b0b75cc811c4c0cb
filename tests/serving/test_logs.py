import io
import json
import logging

import pytest

from bentobelt import Settings
from bentobelt.serving import logs


@pytest.mark.parametrize(("level", "logged"), [("DEBUG", 3), ("info", 2), ("warning", 1), ("error", 0)])
def test_the_level_says_what_is_logged(caplog, level, logged):
    for name in (None, "bentobelt", "bentoml"):
        caplog.set_level(logging.getLogger(name).level, name)  # which puts it back afterwards
    caplog.handler.setLevel(0)
    logs.configure(Settings(log_level=level))
    for each in (logging.DEBUG, logging.INFO, logging.WARNING):
        logging.getLogger("bentobelt.serving").log(each, "a line")
    assert len(caplog.records) == logged


def test_what_a_library_prints_to_standard_error_becomes_json_too():
    stream = io.StringIO()
    print("\r 0%", "\r 100%", "\n\n%s: two", file=logs._JsonLines(stream))
    assert [json.loads(line)["message"] for line in stream.getvalue().splitlines()] == [" 100%", "%s: two"]


def test_a_message_of_several_lines_and_its_traceback_stay_one_line_of_json():
    error = ValueError("why")
    record = logging.LogRecord("a", logging.ERROR, "", 0, "%s", ('one\n"two"',), (ValueError, error, None))
    (line,) = logs.JsonFormatter().format(record).splitlines()
    assert (json.loads(line)["message"], json.loads(line)["exception"]) == ('one\n"two"', "ValueError: why")
