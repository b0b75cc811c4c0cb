import asyncio
import io
import json
import random

import pytest

from bentobelt.errors import InvalidRequest
from bentobelt.generation import bulk

PROMPTS = ["plain", "naïve 🦊", "a\u2028b, c"]


def run(source, out, jsonl=False):
    chance, sent = random.Random(0), []

    async def send(route, body):
        sent.append(body)
        for _ in range(chance.randrange(20)):
            await asyncio.sleep(0)
        return (400, "", {"error": {"message": "no"}}) if body["prompt"] == "refused" else (200, "", body)

    with out.open("a+b") as file:
        lines, _, _ = bulk.resume(bulk.Job(source, jsonl, "/v1/completions", {}), file)
        asyncio.run(bulk.run(lines, send, file, 2, lambda _: None))
    return [json.loads(line) for line in out.read_bytes().splitlines()], sent


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n \n"])
def test_files_give_the_same_results_however_they_were_saved(tmp_path, encoding, newline):
    (tmp_path / "in").write_bytes((newline + newline.join(PROMPTS)).encode(encoding))
    records, _ = run(tmp_path / "in", tmp_path / "out")
    assert [(each["custom_id"], each["response"]["body"]["prompt"]) for each in records] == [
        (f"line-{n}", each) for n, each in enumerate(PROMPTS, 1)
    ]


def test_a_bad_line_gets_an_error_record_and_the_rest_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "MAX_LINE", 5000)
    good = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "fine"}}
    changes = [
        {},
        {"url": "/v1/files"},
        {"url": []},
        {"body": {"prompt": "refused"}},
        {"body": {"stream": True}},
        {"seed": 1},
        {"custom_id": "\ud800", "body": 1},
    ]
    lines = [json.dumps(good | change).encode() for change in changes] + [
        b"{",
        b"[1]",
        b"caf\xe9",
        b"[" * 4000,
        b"x" * 12000,
    ]
    (tmp_path / "in").write_bytes(b"\n".join([*lines, lines[0]]))
    records, _ = run(tmp_path / "in", tmp_path / "out", jsonl=True)
    assert [each["error"] is None for each in records] == [True] + [False] * 11 + [True]
    assert "UTF-8" in records[9]["error"]["message"]


def test_a_job_cut_at_any_byte_resumes_with_no_line_lost_or_doubled(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(f"prompt {index % 7}" for index in range(20)))
    run(source, out)
    whole = out.read_bytes()
    for size in [*range(0, len(whole), 37), len(whole) - 1, len(whole)]:
        out.write_bytes(whole[:size])
        _, sent = run(source, out)
        assert out.read_bytes() == whole
        assert len(sent) == 20 - whole[:size].count(b"\n")


@pytest.mark.parametrize("other", [b"my notes", b"my notes\n", None])
def test_a_file_that_is_not_this_jobs_is_left_alone(tmp_path, other):
    source, out = tmp_path / "in", tmp_path / "out"
    source.write_text("one")
    run(source, out)
    source.write_text("two")
    out.write_bytes(before := other or out.read_bytes())
    with pytest.raises(InvalidRequest, match="not from this input"):
        run(source, out)
    assert out.read_bytes() == before


def test_two_jobs_cannot_write_one_file(tmp_path):
    (tmp_path / "in").write_text("one")
    with (tmp_path / "out").open("a+b") as file:
        bulk.resume(bulk.Job(tmp_path / "in", False, "", {}), file)
        with pytest.raises(InvalidRequest, match="another job"):
            run(tmp_path / "in", tmp_path / "out")


def test_a_null_gives_way_to_the_flag_and_ids_stay_as_they_were(tmp_path):
    bodies = [{"max_tokens": None, "seed": None}, {"max_completion_tokens": 3}, {"max_tokens": 5}]
    lines = [json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}) for body in bodies]
    (tmp_path / "in").write_text("\n".join(lines))
    sent, records = [], []

    async def send(route, body):
        sent.append({name: value for name, value in body.items() if value is not None})
        return 200, "", {}

    job = bulk.Job(tmp_path / "in", True, "", {"max_tokens": 7, "seed": 1})
    asyncio.run(bulk.run(job.lines(), send, io.BytesIO(), 1, records.append))
    assert sent == [{"max_tokens": 7, "seed": 1}, {"max_completion_tokens": 3, "seed": 1}, {"max_tokens": 5, "seed": 1}]
    assert [record["id"] for record in records] == [
        "batch_req_2d92b5e9ee9d9baa65ad73f5",
        "batch_req_3d27a9b18b38af14f4a517df",
        "batch_req_3ae3d8fdafacee62e51c25ce",
    ]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("first", ["“Hi”", "一", "🦊"])
def test_a_wide_file_with_no_mark_is_read_right_or_named_as_such(tmp_path, encoding, first):
    (tmp_path / "in").write_bytes(f"{first} one\ntwo".encode(encoding))
    records, sent = run(tmp_path / "in", tmp_path / "out")
    if sent:
        assert [body["prompt"] for body in sent] == [f"{first} one", "two"]
    else:
        assert "UTF-16" in records[0]["error"]["message"]
