"""Each encoder-decoder family on each backend, against transformers."""

import pytest
import torch

from bentobelt import families
from bentobelt.loading import probe
from bentobelt.loading.encoder_decoder import decoder_of
from bentobelt.loading.tuned import load_program
from tests import encoder_decoders
from tests.cases import sampled
from tests.kernels.backends import backend_named

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the rows that pad a graph


def check_against_transformers(kind, backend):
    model = encoder_decoders.build(kind)
    loaded = load_program(families.record(model.config), model.state_dict(), backend)
    expected = probe.reference_logits(model)
    found = probe.mixed_logits(decoder_of(loaded, backend, probe.CAPACITY))
    torch.testing.assert_close(found, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("kind", encoder_decoders.CONFIGS)
def test_variant_it_gives_transformers_logits(kind, name):
    check_against_transformers(kind, backend_named(name))


@pytest.mark.slow
@pytest.mark.parametrize("kind", sampled(["t5", "whisper"]))
def test_it_gives_transformers_logits_on_triton(kind):
    check_against_transformers(kind, backend_named("triton"))
