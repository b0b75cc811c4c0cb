"""All that one short loan of a GPU can tell: the tests of every kernel and family, and then the benchmark.

It goes on past a failure, stops in time, and ends with one table. Each part's log is kept in the folder gpu-check.
"""

import re
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from bentobelt.machine import cores

TEST_SECONDS = 290  # for all the tests, which run side by side
BENCHMARK_SECONDS = 170
MAX_AT_ONCE = 12  # each takes half a gigabyte of the card
FAMILIES = "tests/families/test_families.py"
FAMILY_GROUPS = ("qwen", "gemma", "llama or mistral or ministral", "granite or nemotron or lfm")
TESTS = {  # the arguments of pytest
    "attention": ["tests/kernels/test_cuda.py", "-k", "attention or cache"],
    "products, graphs and self-checks": ["tests/kernels/test_cuda.py", "-k", "not (attention or cache)"],
    "the cut": ["tests/kernels/test_cut.py", "-k", "graphs"],
    **{f"families: {group}": [FAMILIES, "-k", f"triton and ({group})"] for group in FAMILY_GROUPS},
    "the other families": [FAMILIES, "-k", f"(triton or graphs) and not ({' or '.join(FAMILY_GROUPS)})"],
    "Whisper, T5 and draft heads": ["tests/families", "--ignore", FAMILIES, "-k", "triton"],
    "encoders": ["tests/loading/test_encoder_models.py", "-k", "on_a_gpu"],
    "fusion": ["tests/kernels/test_programs.py", "-k", "triton"],
    "sampling and overlap": ["tests/kernels/test_drawing.py", "tests/engine/test_overlap.py", "-k", "not numba"],
}


class Part(NamedTuple):
    name: str
    outcome: str  # "ok", "FAILED" or "CUT SHORT"
    seconds: float
    lines: list[str]  # that the table shows below it


def run(name: str, command: list[str], deadline: float, folder: Path) -> Part:
    started = time.monotonic()
    log = folder / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}.log"
    with log.open("wb") as file:
        try:
            code = subprocess.run(command, stdout=file, stderr=file, timeout=max(0, deadline - started)).returncode
            outcome = "FAILED" if code else "ok"
        except subprocess.TimeoutExpired:
            outcome = "CUT SHORT"
    return Part(name, outcome, time.monotonic() - started, telling_lines(log.read_text(errors="replace"), outcome))


def telling_lines(log: str, outcome: str) -> list[str]:
    """Of pytest, the counts and each failure, even if it did not end. Of the benchmark, its figures."""
    if results := re.findall(r"^(\S+::.*) (PASSED|FAILED|ERROR)\b", log, re.MULTILINE):
        failed = [test for test, result in results if result != "PASSED"]
        reasons = dict(re.findall(r"^(?:FAILED|ERROR) (\S+::.*?) - (.*)", log, re.MULTILINE))
        counts = f"{len(results) - len(failed)} passed, {len(failed)} failed"
        return [counts, *(f"{test.partition('::')[2]} {reasons.get(test, '')}" for test in failed)]
    lines = log.strip().splitlines()
    figures = [line for line in lines if re.search(r"/s|Going on without|failed:", line)]
    return figures + (lines[-1:] if outcome != "ok" else [])


def run_all(commands: Mapping[str, list[str]], seconds: float, folder: Path) -> list[Part]:
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(min(MAX_AT_ONCE, cores())) as threads:
        return list(threads.map(lambda name: run(name, commands[name], deadline, folder), commands))


def table(parts: list[Part]) -> str:
    width = max(len(part.name) for part in parts)
    rows = []
    for part in parts:
        first, *others = part.lines or [""]
        rows.append(f"{part.name:{width}}  {part.outcome:9}  {part.seconds:3.0f} s  {first}")
        rows += [f"{'':{width + 20}}{line[:160]}" for line in others]
    return "\n".join(rows)


def main() -> None:
    folder = Path("gpu-check")
    folder.mkdir(exist_ok=True)
    pytest = [sys.executable, "-u", "-m", "pytest", "-vv", "--tb=short", "-p", "no:cacheprovider"]
    parts = run_all({name: [*pytest, *arguments] for name, arguments in TESTS.items()}, TEST_SECONDS, folder)
    parts += run_all({"speed": [sys.executable, "-u", "-m", "benchmarks.gpu"]}, BENCHMARK_SECONDS, folder)
    print(table(parts))
    sys.exit(any(part.outcome != "ok" for part in parts))


if __name__ == "__main__":
    main()
