import pytest


def sampled(cases, count=1):
    """For `parametrize`. Only `make test-all` runs those after the first `count`."""
    cases = list(cases)
    return cases[:count] + [pytest.param(case, marks=pytest.mark.exhaustive) for case in cases[count:]]
