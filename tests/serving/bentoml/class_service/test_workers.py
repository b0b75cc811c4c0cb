"""Worker processes under `bentoml serve`: who gets a call, and how they end."""

import os
import signal

import psutil
import pytest

from tests.cases import sampled
from tests.serving.bentoml.class_service.ledger import serving
from tests.waiting import eventually, is_gone

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("events"), workers=2, STAMP=1) as served:
        served.let("now")
        yield served


def test_each_worker_has_its_own_process_number_and_environment(ledger):
    held = [ledger.begin("/hold", name="both") for _ in range(2)]
    assert len(set(ledger.holders("both", 2))) == 2
    ledger.let("both")
    assert sorted(each.result().json()[1:] for each in held) == [[1, 1, 1], [2, 2, 2]]


def test_middleware_runs_once_and_where_the_instance_is(ledger):
    replies = [ledger.post("/hold", name="now"), ledger.post("/record", items=["a"]), ledger.http.get("/metrics")]
    assert [(each.status_code, each.headers.get_list("x-stamp")) for each in replies] == [(200, ["1"])] * 3


@pytest.mark.parametrize("route", ["/hold", "/job/submit"])
def test_no_call_waits_behind_a_long_one_while_another_worker_is_free(ledger, route):
    name = route.replace("/", "")
    ledger.begin(route, name=name)
    (busy,) = ledger.holders(name)
    for _ in range(5):
        quick = [ledger.begin("/hold", name="now") for _ in range(2)]
        assert busy not in [each.result().json()[0] for each in quick]
    ledger.let(name)
    eventually(lambda: ledger.calls("hold") == ledger.calls("job") == (0, 0))


def test_a_worker_that_is_killed_loses_only_its_own_call_and_is_started_again(ledger):
    lost = ledger.begin("/hold", name="lost")
    (victim,) = ledger.holders("lost")
    kept = [ledger.begin("/hold", name="kept") for _ in range(2)]
    eventually(lambda: ledger.calls("hold") == (2, 1))
    os.kill(victim, signal.SIGKILL)
    assert (lost.result().status_code, "was lost with this call" in lost.result().text) == (503, True)
    assert [ledger.http.get(route).status_code for route in ("/readyz", "/livez")] == [200, 200]
    assert victim not in ledger.holders("kept", 2)
    ledger.let("kept")
    assert sorted(each.result().json()[1] for each in kept) == [1, 2]


def test_no_process_outlives_a_server_that_is_killed(ledger):
    supervisor = psutil.Process(ledger.server.process.pid)
    ledger.begin("/hold", name="never")
    (worker,) = ledger.holders("never")
    front = psutil.Process(worker).parent()
    family = [front.pid, *(each.pid for each in front.children())]
    front.kill()
    eventually(lambda: all(map(is_gone, family)))

    with ledger.connect("/hold", name="never"):  # BentoML starts the server's process again
        ledger.holders("never", 2)
    family = [each.pid for each in supervisor.children(recursive=True)]
    supervisor.kill()
    eventually(lambda: all(map(is_gone, family)))
    assert len(family) >= 3


def test_a_worker_that_cannot_start_ends_the_server(tmp_path):
    (tmp_path / "broken").touch()
    with serving(tmp_path, workers=2, ready=None) as ledger:
        assert ledger.server.process.wait(60) == 1
        assert "the model is broken" in ledger.server.log


@pytest.mark.parametrize("workers", sampled([2, 1]))
def test_the_timeout_holds_until_a_reply_begins_and_a_thread_is_kept_until_its_work_ends(tmp_path, workers):
    with serving(tmp_path, workers, TIMEOUT=2) as ledger:
        stream = ledger.begin("/pause", name="late")
        ledger.holders("late")
        calls = [ledger.begin("/hold", name="slow") for _ in range(workers + 1)]
        assert [each.result().status_code for each in calls] == [504] * (workers + 1)
        eventually(lambda: ledger.calls("hold") == (workers, 0))
        ledger.let("late")
        ledger.let("slow")
        assert stream.result().text == "ab"
        assert ledger.post("/hold", name="slow").is_success
        assert ledger.post("/hold", name="never").status_code == 504
        ledger.server.process.terminate()
        assert ledger.server.process.wait(60) == 0


def test_a_decorated_runnable_is_served_from_processes_that_import_it_as_bentoml_does(tmp_path):
    with serving(tmp_path, workers=1, service="Apart") as ledger:
        held = [ledger.begin("/hold", name="both") for _ in range(2)]
        pids = ledger.holders("both", 2)
        ledger.let("both")
        assert sorted(each.result().json()[1] for each in held) == [1, 2]
        assert {row["pid"] for row in ledger.http.get("/status").json()} == set(pids)
