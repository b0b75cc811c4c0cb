"""What BentoML promises to the code of a plain class, with one worker and with two."""

import hashlib
import io
import itertools
import json
import random

import httpx
import PIL.Image
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.bentoml.class_service.ledger import serving
from tests.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def ledger(request, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("events"), request.param) as served:
        yield served


def one_batch(ledger, name, calls):
    """The replies to calls that are all queued, in this order, while every worker is busy."""
    held = []
    for count in range(1, ledger.workers + 1):
        held.append(ledger.begin("/record", items=[name]))
        ledger.holders(name, count)
    replies = []
    for items in calls:
        replies.append(ledger.begin("/record", items=items))
        eventually(lambda: ledger.calls("record")[1] == len(replies))
    ledger.let(name)
    assert all(each.result().is_success for each in held)
    return [each.result() for each in replies]


def samples(ledger, name, **labels):
    families = text_string_to_metric_families(ledger.http.get("/metrics").text)
    found = [each for family in families for each in family.samples if each.name == name]
    return sum(each.value for each in found if labels.items() <= each.labels.items())


def test_a_batch_has_the_calls_of_all_connections_once_and_in_order_and_is_in_bentomls_metric(ledger):
    before = samples(ledger, "bentoml_service_adaptive_batch_size_sum", method_name="record", runner_name="Ledger")
    calls = [["z" * 900, "a"], ["bad"], ["y", "b" * 900, "c"]]
    replies = one_batch(ledger, "wait-1", calls)
    assert [(each.status_code, "a bad item" in each.text) for each in replies] == [(400, True)] * 3
    assert ledger.noted("batches")[ledger.workers :] == [f"{'z' * 20},a,bad,y,{'b' * 20},c"]
    assert (
        samples(ledger, "bentoml_service_adaptive_batch_size_sum", method_name="record") == before + ledger.workers + 3
    )


def test_an_exception_in_a_rows_place_fails_only_its_call(ledger):
    replies = one_batch(ledger, "wait-2", [["a"], ["b", "odd"], ["c"]])
    assert [each.status_code for each in replies] == [200, 400, 200]
    assert (replies[2].json(), ledger.noted("batches")[-1]) == (["c"], "a,b,odd,c")


def test_a_large_call_runs_piece_after_piece(ledger):
    items = [f"{number:02}".ljust(20_000) for number in range(20)]
    for sent in (items, [item[:20] for item in items]):
        assert ledger.post("/record", items=sent).json() == [item[:20] for item in items]
        pieces = [[int(item) for item in batch.split(",")] for batch in ledger.noted("batches")[-3:]]
        assert pieces == [list(range(8)), list(range(8, 16)), list(range(16, 20))]


def test_calls_share_a_ctx_only_with_their_own_callers(ledger):
    held = []
    for count in range(1, ledger.workers + 1):
        held.append(ledger.begin("/write", {"x-user": "ada"}, texts=["wait-3"]))
        ledger.holders("wait-3", count)
    users = {f"{user}{number}": user for user in ("ada", "bob") for number in range(4)}
    replies = {text: ledger.begin("/write", {"x-user": user}, texts=[text]) for text, user in users.items()}
    eventually(lambda: sum(ledger.calls("write")) == ledger.workers + len(users))
    ledger.let("wait-3")
    for text, reply in replies.items():
        assert (reply.result().json()[0]["text"], reply.result().headers["x-user"]) == (text, users[text])
    batches = [line.split(",") for line in ledger.noted("writes")[ledger.workers :]]
    assert all(len({users[text] for text in batch}) == 1 for batch in batches)
    assert len(batches) < len(users)


def test_a_call_sees_its_client_leave_and_runs_to_its_end(ledger):
    with ledger.connect("/transfer", name="debit"):
        eventually(lambda: ledger.noted("debit-begun"))
    eventually(lambda: ledger.noted("debit-after"))


def test_calls_that_wait_run_though_their_clients_have_left(ledger):
    clients = [ledger.connect("/hold", name="hook") for _ in range(6)]
    eventually(lambda: sum(ledger.calls("hold")) == 6)
    for client in clients:
        client.close()
    with ledger.connect("/transfer", name="later"):  # by whose end the others' leaving has been seen
        eventually(lambda: ledger.noted("later-begun"))
    eventually(lambda: ledger.noted("later-after"))
    ledger.let("hook")
    assert len(ledger.holders("hook", 6)) == 6


def test_a_cancellable_call_is_cancelled_and_keeps_bentomls_concurrency(ledger):
    clients = [ledger.connect("/search", name="needle") for _ in range(5)]
    ledger.holders("needle", 5)
    for client in clients:
        client.close()
    eventually(lambda: len(ledger.noted("needle-cancelled")) == 5)


def test_an_item_is_sent_before_its_generator_goes_on_which_is_closed_when_its_reader_leaves(ledger):
    with ledger.http.stream("POST", "/count", json={"name": "numbers"}) as reply:
        text = ""
        for piece in reply.iter_text():
            text += piece
            if text.count("}") > 200:
                break
    numbers = [json.loads(each + "}")["number"] for each in text.split("}")[:200]]
    assert numbers == list(range(200))
    eventually(lambda: ledger.noted("numbers-closed"))
    eventually(lambda: ledger.calls("count") == (0, 0))


def test_a_stream_that_raises_does_not_look_finished(ledger):
    ledger.let("now")
    with pytest.raises(httpx.RemoteProtocolError):
        ledger.post("/pause", name="now", fails=True)


def test_large_uploads_tensors_and_images_pass(ledger):
    data = random.Random(0).randbytes(40 * 2**20)
    assert ledger.http.post("/digest", files={"file": data}).text == hashlib.sha256(data).hexdigest()
    assert ledger.post("/shape", data=[[[0]] * 640] * 2000).json() == [2000, 640, 1]
    file = io.BytesIO()
    PIL.Image.new("RGB", (31, 9)).save(file, "JPEG")
    assert ledger.http.post("/widths", files=[("images", ("a.jpg", file.getvalue()))] * 2).json() == [31, 31]


def test_an_app_reads_a_body_as_it_arrives(ledger):
    def pieces():
        for count in itertools.islice(itertools.count(), 5):
            eventually(lambda count=count: len(ledger.noted("pieces")) >= count)
            yield b"x" * 10

    assert ledger.http.post("/app/size", content=pieces()).json() == 50


def test_a_body_over_the_limit_is_refused_whether_or_not_its_length_is_declared(ledger):
    for route in ("/shape", "/app/size", "/record"):
        reply = ledger.http.post(route, content=itertools.repeat(b" " * 2**20, 257))
        assert (reply.status_code, "max_body_bytes" in reply.text) == (413, True)
    with ledger.connect("/hold", name="now") as client:
        client.recv(999)
        client.sendall(b"POST /digest HTTP/1.1\r\ncontent-type: audio/wav\r\ncontent-length: 3000000000\r\n\r\n")
        eventually(lambda: b"max_upload_bytes" in client.recv(9999))


def test_the_users_probe_and_metrics_and_bentomls_log_and_counts_stay(ledger):
    ledger.let("now")
    before = samples(ledger, "bentoml_service_request_total", endpoint="/hold")
    replies = [ledger.post("/hold", name="now"), ledger.post("/record", items=["a"])]
    assert samples(ledger, "bentoml_service_request_total", endpoint="/hold") == before + 1
    assert samples(ledger, "own_metric") in (1, 2)
    assert "method=POST,path=/record" in ledger.server.log
    request_id = replies[0].headers["x-bentoml-request-id"]
    eventually(lambda: any("path=/hold" in line and request_id in line for line in ledger.server.log.splitlines()))
    assert "POST '/record'" not in ledger.server.log
    ledger.let("unready")
    assert [ledger.http.get(route).status_code for route in ("/readyz", "/livez")] == [503, 200]
    (ledger.events / "unready").unlink()


def test_a_stop_waits_for_accepted_calls_and_tasks_which_can_still_call_their_service(ledger):
    ledger.post("/job/submit", name="last")
    calls = [ledger.begin("/relay", name="last"), *(ledger.begin("/hold", name="last") for _ in range(4))]
    eventually(lambda: sum(ledger.calls("hold")) == 4 and ledger.calls("relay")[0])
    ledger.server.process.terminate()

    def is_refusing():
        try:
            return not httpx.get(ledger.server.url + "/readyz").is_success
        except httpx.TransportError:
            return True

    eventually(is_refusing)
    ledger.let("last")
    assert [each.result().status_code for each in calls] == [200] * 5
    assert ledger.server.process.wait(60) == 0
    assert len(set(ledger.noted("closed"))) == ledger.workers
