"""A program that is cut, with Triton on one side and the CPU's kernels on the other."""

from dataclasses import replace

import pytest
import torch

from bentobelt import families
from bentobelt.errors import Unsupported
from bentobelt.graph.nodes import OnHost
from bentobelt.kernels.interface import Capacity
from bentobelt.loading.offload import Offloadable
from bentobelt.loading.tuned import Host, TunedDecoder, load_program
from bentobelt.lowrank import Update
from tests import tiny
from tests.cases import sampled
from tests.kernels.backends import backend_named
from tests.loading.architectures import ARCHITECTURES

CAPACITY = Capacity(cache_tokens=512, context=128, step_tokens=64, sequences=2, state_slots=4)
TUNED = [name for name, (path, _) in ARCHITECTURES.items() if path == "tuned"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the rows that pad a graph


def cut_model(name, backend, layers, capacity=CAPACITY):
    model = tiny.build(name.partition("/")[0], **ARCHITECTURES[name][1])
    program = families.record(model.config.get_text_config())
    modules = {module.name for module in Offloadable.of([program]).modules(layers)}
    loaded = load_program(program, model.state_dict(), backend, host=Host(modules, backend_named("cpu")))
    assert modules.isdisjoint(module.name for module in loaded.program.modules)
    return model, TunedDecoder(loaded, backend, capacity), sum(isinstance(x, OnHost) for x in loaded.program.values)


def check(model, decoder, lengths, chunk, prompts):
    texts = tiny.texts(*lengths)
    for text, logits in zip(texts, tiny.chunked_logits(decoder, texts, chunk, prompts), strict=True):
        torch.testing.assert_close(logits, tiny.reference(model, text), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", TUNED)
def test_every_family_can_be_cut(name):
    model, decoder, trips = cut_model(name, backend_named("reference"), layers=9)
    assert trips
    check(model, decoder, (20, 4), 17, [18, 2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", sampled([("qwen3_5_moe_text", 2, 2), ("llama", 1, 2), ("gpt_oss", 1, 1), ("nemotron_h", 1, 1)], 2)
)
def test_the_pieces_between_the_trips_to_the_cpu_run_as_graphs(case):
    """A layer's experts are one trip. A dense layer has one before its attention, and one after."""
    name, layers, expected_trips = case
    backend = backend_named("triton")
    model, decoder, trips = cut_model(name, backend, layers, replace(CAPACITY, step_tokens=8))
    assert trips == expected_trips
    check(model, decoder, (6, 4), 3, [5, 2])
    backend.lookup = None  # so that an eager step would fail
    check(model, decoder, (6, 4), 3, [5, 2])


def test_an_adapter_of_a_matrix_in_ram_is_refused():
    _, decoder, _ = cut_model("llama", backend_named("reference"), layers=1)
    update = Update(torch.ones(2, 48).numpy(), torch.ones(48, 2).numpy())
    with pytest.raises(Unsupported, match="which is in RAM"):
        decoder.adapter({"model.layers.0.self_attn.o_proj": update})
