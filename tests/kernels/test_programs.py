"""The reference backend fuses nothing, so it is the oracle of the fusing too."""

import itertools
import random

import numpy as np
import pytest
import torch

from bentobelt import families
from bentobelt.families import bert
from bentobelt.graph import fusion, nodes, ops
from bentobelt.graph.program import Program
from bentobelt.kernels.batch import Texts
from bentobelt.kernels.interface import Capacity
from bentobelt.loading.backends import on_random_weights, random_weights
from bentobelt.loading.encoder_layers import Padding
from bentobelt.loading.tuned import load_program
from tests import tiny
from tests.cases import sampled
from tests.kernels.backends import backend_named

CAPACITY = Capacity(cache_tokens=256, context=64, step_tokens=64, sequences=2, state_slots=4)
DIM = 12
WIDTH = 2 * DIM
ROTARIES = [nodes.Rotary((1.0, 0.5, 0.1)), nodes.Rotary((0.7,) * 6, attention_factor=1.2)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the rows that pad a graph


def random_program(seed):
    """Each new value reads any earlier ones, so that most patterns are there whole, in part, and with other readers."""
    chance = random.Random(seed)
    names = map(str, itertools.count())
    values = [ops.embed("table", 40, WIDTH, scale=WIDTH**0.5)]

    def pick():
        return chance.choice(values[-4:])

    def kept(value):
        values.extend([value] * (chance.random() < 0.2))
        return value

    def linear(x):
        return kept(ops.linear(x, next(names), WIDTH))

    def halves():
        return chance.sample(
            [kept(each) for each in ops.split(ops.linear(pick(), next(names), 2 * WIDTH), [WIDTH] * 2)], 2
        )

    def gated(gate, up):
        return ops.mul(kept(ops.activation(gate, chance.choice(["silu", "gelu_tanh", "gelu"]))), up)

    def attention():
        x = pick()
        queries, keys, new_values = (linear(x) for _ in range(3)) if chance.random() < 0.7 else (pick(), pick(), x)
        if size := chance.choice([0, DIM, DIM, WIDTH]):
            queries, keys = (kept(ops.rms_norm(each, next(names), 1e-5, size)) for each in (queries, keys))
        if chance.random() < 0.7:
            queries, keys = (kept(ops.rope(each, DIM, chance.choices(ROTARIES, [5, 1])[0])) for each in (queries, keys))
        return ops.attend(queries, keys, new_values, DIM, window=chance.choice([0, 5, 18]))

    def experts():
        x = pick()
        routing = ops.route(ops.linear(x, next(names), 5, exact=True), nodes.Router(top_k=2))
        gate, up = (ops.expert_linear(x, routing, f"e.{next(names)}", 7) for _ in range(2))
        inner = ops.mul(ops.activation(gate, chance.choice(["silu", "relu2"])), up)
        return ops.weighted_sum(ops.expert_linear(inner, routing, f"e.{next(names)}", WIDTH, apart=True), routing)

    def scan():
        x = pick()
        dt, beta = ops.split(ops.linear(x, next(names), 4), [2, 2])
        if chance.random() < 0.5:
            return ops.gated_delta(*halves(), x, dt, beta, next(names), DIM)
        return ops.ssm_scan(*halves(), x, dt, next(names), DIM)

    makers = [
        lambda: ops.scale(pick(), next(names), chance.choice([1, WIDTH])),
        lambda: ops.clamp(pick(), -1.0, 0.5, shift=1.0),
        lambda: ops.join(ops.split(pick(), [DIM, DIM])[1], ops.split(pick(), [DIM, DIM])[0], heads=2),
        lambda: ops.mul(pick(), ops.activation(ops.linear(pick(), next(names), 1), "sigmoid")),
        lambda: ops.causal_conv(pick(), next(names), 3, bias=True, activation=chance.choice([None, "silu"])),
        lambda: ops.head_linear(pick(), f"e.{next(names)}", 2, DIM),
        experts,
        scan,
        lambda: ops.add(pick(), linear(pick()), chance.choice([1, 1, 0.5])),
        lambda: ops.add(pick(), pick()),
        lambda: gated(linear(x := pick()), linear(x)),
        lambda: gated(*halves()),
        lambda: ops.add(*halves()),
        lambda: ops.rms_norm(pick(), next(names), 1e-5, chance.choice([0, DIM]), offset=chance.choice([0, 1])),
        lambda: ops.layer_norm(pick(), next(names), 1e-5),
        lambda: ops.softcap(pick(), 2.0),
        attention,
        attention,
    ]
    for _ in range(10):
        values.append(chance.choice(makers)())
    return Program.of_decoder(ops.add(values[-1], ops.add(pick(), chance.choice(values))))


def check_against_reference(name, seed):
    program = random_program(seed)
    texts = tiny.texts(21, 5, vocabulary=40)
    found, expected = (
        torch.cat(tiny.chunked_logits(on_random_weights(program, backend_named(each), CAPACITY), texts, 19, [20, 3]))
        for each in (name, "reference")
    )
    assert (found - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize("seed", range(90))
def test_variant_any_program_gives_the_references_result_on_a_cpu(seed):
    check_against_reference("cpu", seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", sampled(range(5), 3))
def test_any_program_gives_the_references_result_on_triton(seed):
    check_against_reference("triton", seed)


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3"])
def test_a_usual_layer_is_fused_into_two_norms_four_products_and_attention(family):
    program = fusion.fuse(families.record(tiny.build(family, num_hidden_layers=1).config))
    kinds = [type(value).__name__ for value in program.values if not isinstance(value, nodes.Slice | nodes.LogitRows)]
    layer = ["RmsNorm", "Linear", "Attend", "Linear", "RmsNorm", "Linear", "Linear"]
    assert kinds == ["Embed", *layer, "RmsNorm", "Linear"]


def test_only_the_rows_that_need_logits_go_on_after_the_last_attention():
    program = families.record(tiny.build("llama").config)
    late = [name for name, site in program.sites.items() if site.linear in program.on_logit_rows]
    of_last_layer = ("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    assert late == [*(f"model.layers.1.{name}" for name in of_last_layer), "lm_head"]


def random_encoder(seed):
    chance = random.Random(seed)
    x = ops.add(ops.embed("table", 40, WIDTH, WIDTH**0.5), ops.positions(nodes.Parameter("places", (502, WIDTH)), 2))
    for layer in range(3):
        shared = chance.choice([DIM, WIDTH])
        q, k, v = (
            ops.linear(x, f"{layer}.{part}", size) for part, size in zip("qkv", (WIDTH, shared, shared), strict=True)
        )
        if chance.random() < 0.5:
            q, k = (ops.rope(each, DIM, ROTARIES[0]) for each in (q, k))
        bias = chance.choice([None, nodes.Parameter("bias", (2, 11))])
        attended = ops.attend_within(q, k, v, DIM, None, bias, chance.choice([0, 3, 50]), chance.random() < 0.3)
        x = ops.add(x, ops.linear(attended, f"{layer}.o", WIDTH))
        x = ops.layer_norm(x, f"{layer}.norm", 1e-5) if chance.random() < 0.5 else x
    return Program.of(x)


@pytest.mark.parametrize("seed", range(8))
def test_variant_any_encoder_gives_the_references_states_and_the_same_bits_alone(seed):
    program = random_encoder(seed)
    texts = [np.array(text, np.int32) for text in tiny.texts(1, 70, 500, 33, vocabulary=40)]
    cpu, reference = (
        backend.compile_encoder(load_program(program, random_weights(program), backend))
        for backend in map(backend_named, ("cpu", "reference"))
    )
    together = cpu.encode(Texts.of(texts))
    torch.testing.assert_close(together, reference.encode(Texts.of(texts)), atol=1e-4, rtol=1e-4)
    assert together.equal(torch.cat([cpu.encode(Texts.of([text])) for text in texts]))


@pytest.mark.parametrize("name", ["cpu", "triton"])
@pytest.mark.parametrize(("skips_masked", "is_biased"), [(False, True), (True, True), (True, False)])
def test_an_encoders_layer_gives_the_references_states_under_a_mask_with_holes(name, skips_masked, is_biased):
    torch.manual_seed(0)
    program = Program.of(bert.layer(nodes.Input((), WIDTH), bert.Names(), 2, DIM, 40, 1e-5))
    weights = random_weights(program) | {f"{each.name}.bias": torch.randn(each.outputs) for each in program.modules}
    padding = Padding.of((torch.rand(3, 20) < 0.7).numpy(), skips_masked)
    states, bias = torch.randn(len(padding.positions), WIDTH).numpy(), torch.randn(2, 39)

    def encoded(backend):
        texts = Texts(states, padding.lengths, padding.positions, padding.seen)
        encoder = backend.compile_encoder(load_program(program, weights, backend))
        return encoder.encode(texts._replace(bias=bias.to(backend.device) if is_biased else None)).cpu()

    torch.testing.assert_close(encoded(backend_named(name)), encoded(backend_named("reference")), atol=1e-4, rtol=0)
