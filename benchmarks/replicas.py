"""How busy the host keeps several GPUs, with their engines on threads and in processes. The devices are pretend."""

import argparse
import functools
import gc
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from benchmarks import pretend
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.messages import Request
from bentobelt.generation.process.remote import RemoteEngine

STEPS = 300
FIRST_STEPS = 20  # are not timed


class Layout(NamedTuple):
    replicas: int
    in_processes: bool = False
    overlap: bool = True


class Figures(NamedTuple):
    busy_share: float  # of the device's time
    server_seconds: float  # of a core in the server's process, for each step


LAYOUTS = [Layout(1, overlap=False), Layout(1), Layout(2), Layout(4), Layout(2, True), Layout(4, True)]


def run_replica(layout: Layout, step_seconds: float, sequences: int, all_ready: threading.Barrier) -> Figures:
    build = functools.partial(pretend.build, step_seconds, sequences, layout.overlap)
    engine = RemoteEngine(build, torch.device("cpu"), 1, stuck_seconds=60) if layout.in_processes else build().engine
    all_ready.wait()
    requests = [Request([0] * 8, FIRST_STEPS + STEPS + 1, SamplingParams()) for _ in range(sequences)]
    for request in requests:
        engine.add(request)

    def run_steps(count: int) -> None:
        while count:
            if isinstance(engine, RemoteEngine):
                engine.reports.wait()
            report = engine.step()
            if report and report.outputs:
                count -= 1

    run_steps(FIRST_STEPS)
    started = time.monotonic()
    used_before = time.process_time()
    run_steps(STEPS)
    used = (time.process_time() - used_before) / layout.replicas
    return Figures(STEPS * step_seconds / (time.monotonic() - started), used / STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=15)
    step_seconds = parser.parse_args().step_ms / 1000
    gc.freeze()  # as a server does once it has started
    for sequences in (64, 256):
        for layout in LAYOUTS:
            arguments = (layout, step_seconds, sequences, threading.Barrier(layout.replicas))
            with ThreadPoolExecutor(layout.replicas) as pool:
                runs = [pool.submit(run_replica, *arguments) for _ in range(layout.replicas)]
            busy = statistics.mean(run.result().busy_share for run in runs)
            server_ms = 1000 * statistics.mean(run.result().server_seconds for run in runs)
            print(
                f"{sequences} sequences, {layout}: busy {busy:.0%}, {server_ms:.1f} ms a step in the server's process"
            )


if __name__ == "__main__":
    main()
