"""SmolVLM's real weights, through the real clients."""

import json
import subprocess
import sys

import anthropic
import openai
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers

from benchmarks import servers
from tests import vision
from tests.names import SMOLVLM

pytestmark = pytest.mark.slow

QUESTION = "What shape and colour is this?"


def test_every_client_gets_transformers_answer_and_its_count_of_tokens(tmp_path):
    image = PIL.Image.new("RGB", (640, 150), "white")  # which is four tiles, and the whole
    PIL.ImageDraw.Draw(image).ellipse((260, 15, 380, 135), "red")
    url = vision.data_url(image)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    content = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    count = inputs["input_ids"].shape[1]
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, count:]
    expected = (processor.decode(tokens, skip_special_tokens=True).lstrip(), count)
    assert "red" in expected[0].lower()

    greedy = {"model": SMOLVLM, "extra_body": {"temperature": 0}}
    with servers.bentoml(BENTOBELT_MODEL=SMOLVLM) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        chat = client.chat.completions.create(messages=vision.asking(image, QUESTION), max_tokens=12, **greedy)
        assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == expected

        parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": QUESTION}]
        response = client.responses.create(input=[{"role": "user", "content": parts}], max_output_tokens=12, **greedy)
        assert (response.output_text, response.usage.input_tokens) == expected
        assert response.usage.input_tokens_details.cached_tokens > count - 33

        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        turns = [{"role": "user", "content": [{"type": "image", "source": source}, content[1]]}]
        messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
        reply = messages.create(messages=turns, max_tokens=12, **greedy)
        assert (reply.content[0].text, reply.usage.input_tokens + reply.usage.cache_read_input_tokens) == expected
        assert messages.count_tokens(model=SMOLVLM, messages=turns).input_tokens == count

        low = client.chat.completions.create(
            messages=vision.asking(image, QUESTION, detail="low"), max_tokens=1, **greedy
        )
        assert low.usage.prompt_tokens < 90

        body = {"model": SMOLVLM, "messages": vision.asking(image, QUESTION), "max_tokens": 12, "temperature": 0}
        line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
        (tmp_path / "in.jsonl").write_text(json.dumps(line))
        command = [f"{sys.prefix}/bin/bentobelt", "batch", "in.jsonl", "-o", "out.jsonl", "--url", server.url]
        subprocess.run(command, cwd=tmp_path, check=True)
        record = json.loads((tmp_path / "out.jsonl").read_text())
        assert record["response"]["body"]["choices"][0]["message"]["content"] == expected[0]
