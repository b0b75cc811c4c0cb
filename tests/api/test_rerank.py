"""The three shapes of reranking, on a real model."""

import httpx
import pytest
import torch

QUERY = "What is the capital of France?"
TEXTS = ["Bees make honey.", "Paris is the capital of France.", ""]


def post(server, route, **body):
    return httpx.post(server.url + route, json={"query": QUERY, **body}, timeout=60)


def test_every_shape_gives_the_same_scores(server):
    first = post(server, "/v1/rerank", documents=[{"text": text} for text in TEXTS]).json()["results"]
    assert (first[0]["index"], first[0]["document"]) == (1, {"text": TEXTS[1]})
    expected = [(each["index"], each["relevance_score"]) for each in first]
    second = post(server, "/v2/rerank", documents=TEXTS, top_n=2, max_tokens_per_doc=4096).json()["results"]
    assert [tuple(each.values()) for each in second] == expected[:2]
    tei = post(server, "/rerank", texts=TEXTS, return_text=True, truncate=True).json()
    assert tei == [{"index": index, "score": score, "text": TEXTS[index]} for index, score in expected]
    logits = torch.tensor([each["score"] for each in post(server, "/rerank", texts=TEXTS, raw_scores=True).json()])
    assert logits.sigmoid().tolist() == pytest.approx([score for _, score in expected], rel=1e-5)


def test_json_that_claims_to_be_an_upload_has_the_limits_of_json(server):
    for route in ("/rerank", "/score"):
        upload = httpx.post(server.url + route, content=b" " + b"[" * 999, headers={"content-type": "image/png"})
        assert "limit of 64" in upload.json()["error"]["message"]
    assert "limit of 64" in httpx.post(f"{server.url}/score", files={"pairs": ("a", b"[" * 999)}).text
    assert httpx.post(f"{server.url}/score", files={"pairs": ("a", b'[["a", "b"]]')}).status_code == 200
