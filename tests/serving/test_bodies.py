import pytest

from bentobelt import Overloaded
from bentobelt.serving.bodies import Budget

MIB = 2**20


def test_large_bodies_share_a_budget_and_leave_room_for_smaller_ones():
    budget = Budget(16 * MIB)
    for account in range(7):
        budget.charge(account, 16 * MIB, 16 * MIB)
    with pytest.raises(Overloaded, match="8 times max_body_bytes"):
        budget.charge("large", 0, 16 * MIB)
    for account in range(7, 22):
        budget.charge(account, MIB, MIB)
    for _ in range(2):
        with budget.account() as last:
            budget.charge(last, MIB, MIB)
            with pytest.raises(Overloaded):
                budget.charge("medium", 0, MIB)
            budget.charge("small", 2**16, 2**16)


def test_a_body_that_is_announced_and_never_sent_holds_nothing():
    budget = Budget(16 * MIB)
    for account in range(100):
        budget.charge(account, 0, 16 * MIB)
    for account in range(7):
        budget.charge(account, 16 * MIB, 16 * MIB)
    with pytest.raises(Overloaded):
        budget.charge(7, 1, 16 * MIB)
