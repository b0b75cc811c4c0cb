from typing import Annotated

import pydantic
import pytest

import bentobelt

GREEDY = {"temperature": 0, "max_tokens": 12, "progress": False}


def test_results_come_in_order_with_a_progress_bar_even_past_the_queues_limit(tiny, llm, capsys):
    prompts = [f"prompt {index}" * (1 + index % 5) for index in range(20)]
    with bentobelt.LLM(tiny, max_running=2, max_waiting=4) as small:
        texts = [result.text for result in small.generate(prompts, **GREEDY | {"progress": True})]
    assert texts == [llm.generate(prompt, **GREEDY)[0].text for prompt in prompts]
    assert "20/20" in capsys.readouterr().err


def test_chat_takes_one_conversation_or_several(llm):
    first, second = ([{"role": role, "content": "hello"}] for role in ("system", "developer"))
    expected = llm.generate("<|start|>system\nhello<|end|>\n<|start|>assistant\n", **GREEDY)[0].tokens
    assert [result.tokens for result in llm.chat(first, **GREEDY) + llm.chat([first, second], **GREEDY)] == [
        expected
    ] * 3


def test_a_bad_prompt_is_named_before_any_runs(llm):
    with pytest.raises(bentobelt.InvalidRequest, match="item 1: prompt is empty"):
        llm.generate(["fine", ""])
    with pytest.raises(bentobelt.InvalidRequest, match="temperatur: this parameter is not supported"):
        llm.generate("fine", temperatur=0)


def test_a_result_that_fails_its_class_loses_no_other(llm):
    class Answer(pydantic.BaseModel):
        yes: Annotated[bool, pydantic.AfterValidator(lambda value: value or int("no"))]

    with pytest.warns(UserWarning, match="of 16 results have an error"):
        results = llm.generate("a", response_format=Answer, n=16, seed=0, temperature=9, progress=False)
    assert {(result.parsed is None, result.error is None) for result in results} == {(True, False), (False, True)}
