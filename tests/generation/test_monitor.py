import logging

from bentobelt.engine.messages import Report
from bentobelt.generation.monitor import Monitor
from tests.adaptive_batching.tokens.simulation import Simulation


def test_a_status_line_is_logged_while_there_is_work(caplog):
    simulation = Simulation(blocks=10, max_running=1)
    monitor = Monitor("model", lambda: simulation.now)
    for _ in range(3):
        simulation.add([1] * 20, 5)
    simulation.step()
    with caplog.at_level(logging.INFO):
        for simulation.now in (100, 102, 105):
            monitor.record(Report(stats=simulation.scheduler.stats()))
    assert caplog.messages == [
        "model: prompt 4 tokens/s, output 0 tokens/s, running 1, waiting 2 (2 for slots), "
        "cache use 20%, cache hits 0%, preemptions 0"
    ]
