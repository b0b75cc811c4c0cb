import pytest

from bentobelt.errors import RateLimited
from bentobelt.runtime.telemetry.usage import TokenLimit, Usage


def test_a_key_may_overdraw_once_and_is_told_when_it_has_tokens_again():
    now = [0]
    limit = TokenLimit(120, clock=lambda: now[-1])
    now.append(1000)  # which saves up no more than a minute's
    first, second = Usage(), Usage()
    first.limit = second.limit = limit
    first.admit("model", 100)
    first.count("model", output_tokens=39)
    first.admit("other", 20)  # a request that is under way goes on
    with pytest.raises(RateLimited) as refusal:
        second.admit("model", 1)
    assert refusal.value.retry_seconds == 20
    now.append(1019)
    with pytest.raises(RateLimited):
        second.admit("model", 1)
    now.append(1020)
    second.admit("model", 1)
    assert second.tally("model").prompt_tokens == 1
