"""/v1/completions on a real model."""

import httpx

from tests.api.asking import ASK, STORY, chat, complete


def test_prompts_may_be_lists_and_token_ids_and_can_be_scored(server, client):
    tokens = httpx.post(f"{server.url}/tokenize", json={"prompt": STORY}).json()["tokens"]
    assert httpx.post(f"{server.url}/detokenize", json={"tokens": tokens}).json() == {"prompt": STORY}
    assert (
        httpx.post(f"{server.url}/tokenize", json={"messages": ASK}).json()["count"] == chat(client).usage.prompt_tokens
    )
    replies = [
        complete(client, prompt, echo=True, logprobs=1, max_tokens=2)
        for prompt in (STORY, tokens, ["x", STORY], [[5], tokens])
    ]
    assert len({reply.choices[-1].model_dump_json(exclude={"index"}) for reply in replies}) == 1
    choice = replies[0].choices[0]
    assert [
        choice.text[at:][: len(token)]
        for at, token in zip(choice.logprobs.text_offset, choice.logprobs.tokens, strict=True)
    ] == choice.logprobs.tokens
    scored = complete(client, echo=True, logprobs=1, max_tokens=0).choices[0]
    assert (scored.text, scored.logprobs.token_logprobs) == (STORY, [None, *choice.logprobs.token_logprobs[1:-2]])


def test_a_stop_string_across_tokens_never_shows(client):
    full = complete(client, max_tokens=16).choices[0].text
    stop = full[14:27]
    chunks = list(complete(client, max_tokens=16, stop=["unsaid", stop], stream=True))
    assert ("".join(each.choices[0].text for each in chunks), chunks[-1].choices[0].finish_reason) == (
        full[: full.index(stop)],
        "stop",
    )
