"""With no GPU, Triton can still compile for one."""

import os
import subprocess
import sys

import pytest

from tests.cases import sampled

pytest.importorskip("triton")
pytestmark = pytest.mark.slow
TARGETS = ["86 bfloat16", "75 float16", "89 bfloat16", "90 bfloat16", "80 float16", "75 float32"]


def run(*arguments):
    command = [sys.executable, "-m", "tests.kernels.compile_triton", *arguments]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("target", sampled(TARGETS, 2))
def test_at_real_sizes_the_kernels_fit_the_shared_memory_and_spill_nothing(target):
    run(*target.split())


def test_nothing_is_compiled_under_traffic():
    run("traffic")
