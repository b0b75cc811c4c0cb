import random

from bentobelt.memory import Need
from bentobelt.runtime.registry import eviction
from bentobelt.runtime.registry.eviction import Tenant
from bentobelt.runtime.registry.ledger import Ledger

GB = 10**9


def test_models_that_fit_together_get_the_memory_budgets_they_need_and_never_more_than_there_is():
    chance = random.Random(0)
    for _ in range(500):
        models = []
        for _ in range(chance.randint(1, 4)):
            sizes = sorted(chance.choices(range(1, 100), k=3)) if chance.random() < 0.7 else [chance.randint(1, 99)] * 3
            models.append([Need(*sizes)] * chance.randint(1, 3))
        least = sum(need.least for model in models for need in model)
        ledger = Ledger(chance.choice(["cpu", "cuda:1"]), least + chance.choice([0, 20, 300, 5000]))
        is_roomy = sum(need.enough for model in models for need in model) <= ledger.total
        for index, model in enumerate(models):
            memory_budget = ledger.memory_budget(model, due=models[index + 1 :], possible=[])
            assert (model[0].enough if is_roomy else model[0].least) <= memory_budget <= model[0].most
            ledger.hold(index, memory_budget * len(model))
        assert ledger.free >= 0


def test_a_cache_leaves_room_for_a_model_that_may_come_unless_both_cannot_fit():
    ledger = Ledger("cuda:0", 20 * GB)
    growing = Need(4 * GB, 5 * GB, 100 * GB)
    assert ledger.memory_budget([growing], [], []) == 18.5 * GB
    assert ledger.memory_budget([growing], [], [[Need.exactly(10 * GB)]]) == 9.5 * GB
    assert ledger.memory_budget([growing], [], [[Need.exactly(16 * GB)]]) == 18.5 * GB


def test_a_refusal_has_the_sizes_and_what_would_fit():
    ledger = Ledger("cpu", 10 * GB)
    need = Need(8 * GB, 9 * GB, 9 * GB, by_dtype={"int8": 4 * GB, "int4": 2 * GB})
    assert ledger.objection([need], {"a": 2 * GB}) is None
    assert ledger.objection([need] * 2, {"a": 3 * GB}) == (
        "it needs 16.0 GB for 2 replicas, and cpu has 10.0 GB for models, of which a takes 3.0 GB: "
        "with --dtype int4 it would need 4.0 GB"
    )


def test_the_idle_make_room_before_the_busy_and_nobody_goes_in_vain():
    small, large = Tenant("small", {"cpu": 1}, False, leaves_at=1), Tenant("large", {"cpu": 5}, False, leaves_at=2)
    busy = Tenant("busy", {"cpu": 9}, True, leaves_at=0)
    chosen = {size: eviction.choose([busy, large, small], {"cpu": size}) for size in (0, 1, 3, 6, 7, 10)}
    assert chosen == {0: [], 1: [small], 3: [large], 6: [small, large], 7: [busy], 10: [small, busy]}
