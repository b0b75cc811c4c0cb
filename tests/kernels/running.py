"""Running single operations. A backend's rows are handles, so an input has to come in as embeddings."""

from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Capacity

CAPACITY = Capacity(cache_tokens=64, context=64, step_tokens=64, sequences=1)


def run_on_rows(kernels, operation, rows):
    """`operation(x)` for a tensor of up to 64 rows, as a tensor. Build `kernels` with CAPACITY."""
    table = kernels.matrix(rows)
    forward = kernels.compile(lambda: kernels.logit_rows(operation(kernels.embed(table))))
    span = Span(sequence=0, tokens=range(len(rows)), start=0, blocks=range(8), logit_count=len(rows))
    return forward([span]).clone()
