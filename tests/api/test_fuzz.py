"""Generated requests: each is refused with its cause or answered as documented, and none leaves a trace."""

import base64
import json
import random
from collections import Counter

import httpx
import hypothesis
import jsonschema
import pytest
import schemathesis
from anthropic.types import ErrorResponse, Message
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from benchmarks import servers
from tests.names import EMBEDDER, RERANKER

pytestmark = pytest.mark.slow

CONTEXT = 64
CODES = {
    400: ("invalid_request", "context_length_exceeded", "thread_unsupported_request"),
    404: ("model_not_found",),
    413: ("request_too_large",),
}
SEEDED = {"prompt": "the name of the user", "seed": 1, "n": 2, "max_tokens": 20, "logprobs": 2}

TEXTS = ["a", "the name", "naïve 🦊", "\x00\n", "<|start|>user"]
OPTIONS = {
    "max_tokens": [0, 1, 5, 20, None],
    "min_tokens": [0, 1],
    "n": [1, 2, 3],
    "temperature": [0, 1e-40, 0.7, 100],
    "top_p": [0, 0.5, 1],
    "top_k": [-1, 1, 2**40],
    "min_p": [0, 0.1, 1],
    "seed": [0, -(2**63)],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "repetition_penalty": [0.01, 100],
    "logit_bias": [{"0": 100}, {"2": 100, "200": 100}, {"5": -100}],
    "stop": ["e", ["the", "[TOOL_CALLS]"]],
    "ignore_eos": [False, True],
    "structured_outputs": [{"regex": "[ab]{1,9}"}, {"choice": ["yes", "🦊"]}, {"json": {"type": "array"}}],
    "stream": [True],
}
TEXT_OPTIONS = OPTIONS | {"echo": [True], "logprobs": [0, 20]}
CHAT_OPTIONS = OPTIONS | {"logprobs": [True]}


@pytest.fixture(scope="module")
def small(tiny):
    with (
        servers.bentoml(
            BENTOBELT_MODEL=tiny, BENTOBELT_MAX_CONTEXT=CONTEXT, BENTOBELT_EXTRA_MODELS=f"{EMBEDDER},{RERANKER}"
        ) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        yield http


@pytest.fixture(autouse=True)
def _a_seeded_answer_is_the_same_afterwards(small):
    before = small.post("/v1/completions", json=SEEDED).json()["choices"]
    yield
    assert small.post("/v1/completions", json=SEEDED).json()["choices"] == before


def check_error(reply):
    assert reply.status_code in CODES, reply.text
    error = reply.json()["error"]
    if reply.url.path.startswith("/v1/messages"):
        ErrorResponse.model_validate(reply.json())
    else:
        assert reply.json().keys() == {"error"}
        assert error.keys() == {"message", "type", "param", "code"}
        assert error["type"] == "invalid_request_error"
    assert error["code"] in CODES[reply.status_code]
    assert len(error["message"].split()) >= 3
    assert "Traceback" not in error["message"]
    if error["param"]:
        assert error["param"][:100] in error["message"] or error["param"] in ("model", "input", "messages")


def check_native_error(reply):
    """A body that does not fit the method's signature is refused by BentoML, in its own shape."""
    if "detail" not in reply.json():
        return check_error(reply)
    assert reply.status_code == 400
    assert "validation error" in reply.json()["error"]
    assert reply.json()["detail"]
    for problem in reply.json()["detail"]:
        assert problem["msg"]
        assert "loc" in problem


def check_choices(body, reasons):
    """`reasons` has each choice's index and finish reason."""
    prompt = body.get("prompt")
    is_several = isinstance(prompt, list) and not isinstance(prompt[0], int)
    count = (len(prompt) if is_several else 1) * (body.get("n") or 1)
    assert sorted(index for index, _ in reasons) == list(range(count))
    assert {reason for _, reason in reasons} <= {"stop", "length", "tool_calls"}


def check_usage(body, usage, choices):
    limits = [body.get("max_tokens"), body.get("max_completion_tokens"), CONTEXT]
    limit = min(each for each in limits if each is not None)
    assert choices * (body.get("min_tokens") or 0) <= usage.completion_tokens <= choices * limit
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def validated(kind, reply):
    """The client's type for completions lacks the nulls that OpenAI itself sends, so those are taken out first."""
    for choice in reply["choices"] if kind is Completion else ():
        for name in ("token_logprobs", "top_logprobs") if choice["logprobs"] else ():
            if choice["logprobs"][name][:1] == [None]:  # of an echoed prompt's first token
                del choice["logprobs"][name][0]
    return kind.model_validate(reply)


def check_stream(body, text):
    *events, done = text.removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    reasons = []
    for event in events:
        chunk = json.loads(event.removeprefix("data: "))
        for choice in chunk["choices"]:
            if choice["finish_reason"]:
                reasons.append((choice["index"], choice["finish_reason"]))
            elif "prompt" in body:
                choice["finish_reason"] = "length"  # another null that the client's type lacks
        usage = validated(Completion if "prompt" in body else ChatCompletionChunk, chunk).usage
    check_choices(body, reasons)
    if (body.get("stream_options") or {}).get("include_usage"):
        check_usage(body, usage, len(reasons))


def check_generation(body, reply):
    if body.get("stream"):
        return check_stream(body, reply.text)
    whole = validated(Completion if "prompt" in body else ChatCompletion, reply.json())
    check_choices(body, [(choice.index, choice.finish_reason) for choice in whole.choices])
    check_usage(body, whole.usage, len(whole.choices))


def check_embeddings(body, reply):
    whole = reply.json()
    for item in whole["data"] if body.get("encoding_format") == "base64" else ():
        item["embedding"] = list(memoryview(base64.b64decode(item["embedding"])).cast("f"))
    count = 1 if isinstance(body["input"], str) else len(body["input"])
    vectors = [item.embedding for item in CreateEmbeddingResponse.model_validate(whole).data]
    assert [len(vector) for vector in vectors] == [body.get("dimensions") or 384] * count


def check_ranking(body, reply):
    scores = [result["relevance_score"] for result in reply.json()["results"]]
    assert len(scores) == len(body["documents"][: body.get("top_n")])
    assert scores == sorted(scores, reverse=True)


def check_tei_ranking(body, reply):
    assert sorted(each["index"] for each in reply.json()) == list(range(len(body["texts"])))


def check_response(body, reply):
    whole = json.loads(reply.text.rpartition("data: ")[2])["response"] if body.get("stream") else reply.json()
    assert whole["status"] in ("completed", "incomplete")
    assert 0 < whole["usage"]["total_tokens"] <= CONTEXT


def check_message(body, reply):
    if body.get("stream"):
        assert reply.text.endswith('{"type":"message_stop"}\n\n')
    else:
        assert Message.model_validate(reply.json()).usage.output_tokens <= body["max_tokens"]


def check_count(_, reply):
    assert reply.json()["input_tokens"] > 0


def check_tokens(_, reply):
    assert reply.json()["count"] == len(reply.json()["tokens"])
    assert reply.json()["max_model_len"] == CONTEXT


def check_text(_, reply):
    assert isinstance(reply.json()["prompt"], str)


CHECKS = {
    "/v1/completions": check_generation,
    "/v1/chat/completions": check_generation,
    "/v1/embeddings": check_embeddings,
    "/v1/rerank": check_ranking,
    "/v2/rerank": check_ranking,
    "/rerank": check_tei_ranking,
    "/v1/responses": check_response,
    "/v1/messages": check_message,
    "/v1/messages/count_tokens": check_count,
    "/tokenize": check_tokens,
    "/detokenize": check_text,
}


def check_by_spec(spec, path, reply):
    documented = spec["paths"][path]["post"]["responses"]["200"]["content"]
    if "application/json" in documented:
        jsonschema.validate(reply.json(), documented["application/json"]["schema"] | {"components": spec["components"]})
    else:
        assert reply.headers["content-type"].partition(";")[0] in documented


def check_reply(spec, path, body, reply):
    is_native = path not in CHECKS
    if reply.status_code == 200 and is_native:
        check_by_spec(spec, path, reply)
    elif reply.status_code == 200:
        CHECKS[path](body, reply)
    elif is_native:
        check_native_error(reply)
    else:
        check_error(reply)


def fuzz(http, spec, path, mode):
    """Counts the statuses of bodies that schemathesis makes to fit the route's schema, or to break it."""
    statuses = Counter()
    operation = schemathesis.openapi.from_dict(spec)[path]["POST"]

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=10,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def send(case):
        body = case.body
        if isinstance(body, dict) and mode == schemathesis.GenerationMode.POSITIVE:
            body = {name: value for name, value in body.items() if name != "model"}  # or nearly all would get a 404
        content = body if isinstance(body, bytes) else json.dumps(body, default=repr)
        reply = http.post(path, content=content, headers={"content-type": "application/json"})
        statuses[reply.status_code] += 1
        check_reply(spec, path, body, reply)

    send()
    return statuses


@pytest.mark.parametrize(
    ("spec_route", "paths"), [("/openapi.json", set(CHECKS)), ("/docs.json", {"/generate", "/embed", "/score"})]
)
def test_bodies_made_from_the_spec_are_answered_or_refused_as_documented(small, spec_route, paths):
    spec = small.get(spec_route).json()
    assert {path for path, operations in spec["paths"].items() if "post" in operations} == paths
    fitting = Counter()
    for path in sorted(paths):
        fitting += fuzz(small, spec, path, schemathesis.GenerationMode.POSITIVE)
        assert fuzz(small, spec, path, schemathesis.GenerationMode.NEGATIVE)[400]
    assert fitting[200] >= fitting.total() / 4
    for path in spec["paths"].keys() - paths:
        assert small.get(path).status_code == 200
    for card in small.get("/v1/models").json()["data"]:
        Model.model_validate(card)


def likely_body(chance, path):
    """Bodies made from the spec seldom get as far as the engine. These are mostly valid, with extreme options."""
    if "chat" in path:
        body = {"messages": [{"role": "user", "content": chance.choice(TEXTS)}]}
        options = CHAT_OPTIONS
    else:
        body = {"prompt": chance.choice([chance.choice(TEXTS), chance.sample(TEXTS, 2), [5, 200], [[5], [0, 1]]])}
        options = TEXT_OPTIONS
    for name in chance.sample(list(options), 6):
        body[name] = chance.choice(options[name])
    if body.get("stream"):
        body["stream_options"] = {"include_usage": True}
    return body


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_mixes_of_options_are_kept_to_and_one_wrong_option_is_named(small, path):
    chance = random.Random(0)
    answered = 0
    for _ in range(60):
        body = likely_body(chance, path)
        reply = small.post(path, json=body)
        if reply.status_code != 200:
            check_error(reply)
            continue
        answered += 1
        check_generation(body, reply)
        name = chance.choice(["n", "top_p", "logit_bias", "response_format", "no_such_option"])
        refusal = small.post(path, json=body | {name: chance.choice([-1, 10**6, "x", [[]], {"a": 1}])})
        check_error(refusal)
        assert refusal.json()["error"]["message"].startswith(name)
    assert answered >= 45
