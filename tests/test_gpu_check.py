import subprocess
import sys

import pytest

from benchmarks import gpu_check

TESTS = """
import time
def test_good(): pass
def test_bad(): raise ValueError("off by 3")
def test_endless(): time.sleep(600)
"""


@pytest.mark.slow
def test_it_goes_on_past_a_failure_and_tells_what_a_part_that_is_cut_short_had_found(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    command = [sys.executable, "-u", "-m", "pytest", "-vv", "--rootdir", str(tmp_path), str(tmp_path)]
    commands = {"one": [*command, "-k", "not endless"], "two": [sys.executable, "-c", "print('5 tokens/s')"]}
    failing, good = gpu_check.run_all(commands, 300, tmp_path)
    assert (failing.outcome, failing.lines) == ("FAILED", ["1 passed, 1 failed", "test_bad ValueError: off by 3"])
    assert (good.outcome, good.lines) == ("ok", ["5 tokens/s"])
    (late,) = gpu_check.run_all({"late": command}, 0, tmp_path)
    assert late.outcome == "CUT SHORT"
    so_far = (tmp_path / "one.log").read_text().partition("= FAILURES")[0]
    assert gpu_check.telling_lines(so_far, "CUT SHORT")[0] == "1 passed, 1 failed"
    assert len(gpu_check.table([failing, good, late]).splitlines()) == 4


@pytest.mark.slow
def test_its_tests_load_without_the_packages_of_the_server():
    """A machine that is lent for its GPU may have no more than torch, transformers, Triton and Numba."""
    files = {each for arguments in gpu_check.TESTS.values() for each in arguments if each.startswith("tests/")}
    program = f"""
import sys, pytest
sys.modules.update(dict.fromkeys(("bentoml", "pydantic", "llguidance", "gguf")))
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:schemathesis", *{sorted(files)}]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
