"""Running small programs. Their input comes in as the rows of an embedding."""

from bentobelt.graph import ops
from bentobelt.graph.program import Program
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Capacity
from bentobelt.loading.tuned import TunedDecoder, load_program

CAPACITY = Capacity(cache_tokens=64, context=64, step_tokens=64, sequences=1)


def decoder_of(backend, function, rows, capacity=CAPACITY, make=None, **weights):
    """`function` of a value, in which token i is row i. `weights` are by the names of modules."""
    program = Program.of_decoder(function(ops.embed("rows", *rows.shape)))
    named = {f"{name}.weight": weight for name, weight in {"rows": rows, **weights}.items()}
    return TunedDecoder(load_program(program, named, backend, make), backend, capacity)


def run_on_rows(backend, function, rows, **more):
    """For up to 64 rows."""
    span = Span(sequence=0, tokens=range(len(rows)), start=0, tables=[range(8)], logit_count=len(rows))
    return decoder_of(backend, function, rows, **more).forward([span]).clone()
