"""Requests to the shared server, through the `openai` client."""

from tests.names import SMOLLM

STORY = "The old ferry left the harbour at dawn, and"
ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]


def complete(client, prompt=STORY, **options):
    return client.completions.create(model=SMOLLM, prompt=prompt, **{"temperature": 0} | options)


def chat(client, messages=ASK, **options):
    return client.chat.completions.create(
        model=SMOLLM, messages=messages, **{"temperature": 0, "max_completion_tokens": 12} | options
    )
