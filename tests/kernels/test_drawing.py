import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from bentobelt.kernels.cpu.backend import CpuSampler
from bentobelt.kernels.interface import DRAW, NO_TOKEN
from bentobelt.kernels.reference.sampling import TorchSampler

VOCABULARY = 1003
DRAWS = 2000
NO_MASKS = np.zeros((0, 32), np.int32)


@pytest.fixture(scope="module", params=["numba", "torch"])
def draw(request):
    sampler = CpuSampler(2) if request.param == "numba" else TorchSampler()
    device = "cuda" if request.param == "torch" and torch.cuda.is_available() else "cpu"

    def sample(logits, draws, masks=NO_MASKS):
        return sampler.sample(logits.to(device).contiguous(), np.array(draws, DRAW), masks).tolist()

    return sample


def settings(temperature, top_p=1, min_p=0, uniform=0.5, top_k=0, mask=-1):
    """In the order of DRAW."""
    return temperature, top_p, min_p, uniform, top_k, mask


@pytest.mark.parametrize("seed", range(24))
def test_variant_draws_follow_the_distribution_that_transformers_defines(draw, seed):
    chance = np.random.default_rng(seed)
    temperature = chance.choice([0.3, 1, 2])
    top_k = chance.choice([0, 0, 1, 5, 40, 2000])
    top_p = chance.choice([1, 0.9, 0.3])
    min_p = chance.choice([0, 0, 0.05])
    logits = torch.tensor(3 * chance.normal(size=(1, VOCABULARY)), dtype=torch.float32)
    allowed = chance.random(1024) < (0.3 if seed % 2 else 1)
    expected = logits.masked_fill(torch.tensor(~allowed[:VOCABULARY]), -torch.inf) / temperature
    for warper in (TopKLogitsWarper(int(top_k) or VOCABULARY), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        expected = warper(None, expected)
    draws = [settings(temperature, top_p, min_p, (index + 0.5) / DRAWS, top_k, mask=0) for index in range(DRAWS)]
    masks = np.packbits(allowed, bitorder="little").view(np.int32)[None]
    tokens = draw(logits.expand(DRAWS, -1), draws, masks)
    assert expected[0, tokens].isfinite().all()
    shares = np.bincount(tokens, minlength=VOCABULARY) / DRAWS
    assert shares == pytest.approx(expected.softmax(1)[0].numpy(), abs=1.1 / DRAWS)


def test_each_row_has_its_own_settings_and_a_bad_row_harms_no_other(draw):
    logits = torch.zeros(7, VOCABULARY)
    logits[:, [7, 900]] = 1
    logits[1, 5] = torch.nan
    logits[2, 5] = torch.inf
    logits[3] = -torch.inf
    masks = np.zeros((2, 32), np.int32)
    masks[0, 1] = -(2**31)  # token 63 alone
    greedy = settings(temperature=0)
    last = settings(temperature=1, top_p=0, uniform=1 - 2**-24)
    allows_one = settings(temperature=1, uniform=0, top_k=3, mask=0)
    allows_none = settings(temperature=1, mask=1)
    tokens = draw(logits, [greedy, greedy, last, last, allows_one, allows_none, last], masks)
    assert tokens == [7, NO_TOKEN, NO_TOKEN, NO_TOKEN, 63, NO_TOKEN, 900]


@pytest.mark.parametrize("vocabulary", [3, 33, 5000])
def test_the_likeliest_tokens_and_their_logprobs_are_those_of_a_sort_and_a_softmax(vocabulary):
    from bentobelt.kernels.cpu.backend import CpuSampler

    logits = torch.randn(6, vocabulary, generator=torch.Generator().manual_seed(0)) * 4
    logits[1] = logits[1].sort().values
    logits[2] = logits[2].round()  # with ties
    logits[3, 2:] = -torch.inf
    count = min(20, vocabulary)
    expected = logits.double().log_softmax(1).sort(descending=True, stable=True)
    for sampler in (TorchSampler(), CpuSampler(2)):
        log_total, best, tokens = sampler.likeliest(logits, count).split([1, count, count], 1)
        torch.testing.assert_close(best - best[:, :1] - log_total, expected.values[:, :count].float())
        assert torch.equal(logits.gather(1, tokens.long()), best)
    assert torch.equal(tokens.long(), expected.indices[:, :count])  # on a CPU, ties are in the order of their tokens
