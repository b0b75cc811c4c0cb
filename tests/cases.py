import pytest


def sampled(cases, count=1):
    """For `parametrize`. Only `make test-all` runs those after the first `count`."""
    cases = list(cases)
    return cases[:count] + [pytest.param(case, marks=pytest.mark.exhaustive) for case in cases[count:]]


def interpreted(*values, usual):
    """A case on Triton, whose interpreter takes seconds for one pass. Unless `usual`, only `make test-all` runs it."""
    return pytest.param(*values, marks=pytest.mark.slow if usual else pytest.mark.exhaustive)
