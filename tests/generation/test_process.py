"""An engine in its own process, as each of several GPUs has. Here the device is the CPU."""

import functools
import logging
import operator
import signal
from dataclasses import replace

import psutil
import pytest
import torch

import bentobelt
from benchmarks import pretend
from bentobelt.checkpoints.adapters import AdapterFiles
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.messages import Request
from bentobelt.generation.inbox import MAX_UNREAD
from bentobelt.generation.process.remote import RemoteEngine
from bentobelt.runtime.runner import served_model_of
from tests import tiny as models
from tests.adapting import adapted
from tests.engine.crowd import TEMPLATE, crowd
from tests.waiting import eventually

pytestmark = pytest.mark.slow


class Apart(bentobelt.LanguageModel):
    def _needs_own_process(self):
        return True


def runner_of(runnable, tiny, **settings):
    return bentobelt.Runner(runnable, init={"model": str(tiny)}, settings=bentobelt.Settings(**settings))


def answers(runner, requests):
    found = [([], [], [], []) for _ in requests]
    for news in runner.outputs.stream(requests):
        for index, output in news:
            assert output.checked().request is requests[index]
            gains = (output.tokens, output.events, output.logprobs, [output.finish] if output.finish else [])
            for whole, gain in zip(found[index], gains, strict=True):
                whole.extend(gain)
    return found


def test_it_answers_pauses_and_cancels_as_in_this_process_and_its_death_is_noticed(tiny, tmp_path, caplog):
    template = tmp_path / "chat.jinja"
    template.write_text(TEMPLATE)
    with runner_of(bentobelt.LanguageModel, tiny, chat_template=str(template)) as here:
        expected = answers(here, crowd(here.prompter.run(), seed=1))
    caplog.set_level(logging.INFO, "bentobelt")
    caplog.clear()
    with runner_of(Apart, tiny, chat_template=str(template), speculation="off") as apart:
        (replica,) = served_model_of(apart).replicas
        process = replica.instance._engine.worker.process
        (loaded,) = [record for record in caplog.records if "takes the tuned path" in record.message]
        assert loaded.process == process.pid
        process.terminate()  # which is meant for the server, and must leave it time to drain
        assert answers(apart, crowd(apart.prompter.run(), seed=1)) == expected

        adapted(models.build("llama"), tmp_path / "adapter")
        weights = AdapterFiles.find("a", str(tmp_path / "adapter")).read()
        replica.run(lambda model: model._set_adapter("a", weights, {}))
        with pytest.raises(bentobelt.StartupError, match="no such linear layer"):
            replica.run(lambda model: model._set_adapter("a", replace(weights, updates={"x": None}), {}))
        pair = [Request([5, 6], 9, SamplingParams(temperature=0), adapter=name) for name in ("a", None)]
        assert operator.ne(*answers(apart, pair))

        def long_requests():
            return [Request([5, 6], MAX_UNREAD, SamplingParams(seed=str(seed))) for seed in range(24)]

        unread = apart.outputs.stream(long_requests())
        tokens = sum(len(output.tokens) for _, output in next(unread))
        eventually(lambda: replica.instance.status()["waiting"]["slow_reader"])
        tokens += sum(len(output.tokens) for news in unread for _, output in news)
        assert tokens == 24 * MAX_UNREAD

        left = apart.outputs.stream(long_requests())
        next(left)
        left.close()
        eventually(lambda: not replica.instance.status()["running"])
        assert not any(replica.instance.status()["waiting"].values())

        cut_short = apart.outputs.stream(long_requests())
        next(cut_short)
        process.kill()
        with pytest.raises(bentobelt.Unavailable, match="its step has failed"):
            list(cut_short)
        assert "has ended, with the status -9" in caplog.text


def test_a_refusal_at_the_start_keeps_its_message(tiny):
    with pytest.raises(bentobelt.StartupError, match="chat_template"), runner_of(Apart, tiny, chat_template="{% if"):
        pass


def test_a_stuck_process_is_ended():
    now = [0]
    build = functools.partial(pretend.build, step_seconds=0, sequences=1, overlap=True)
    engine = RemoteEngine(build, torch.device("cpu"), 1, stuck_seconds=10, clock=lambda: now[-1])
    now.append(100)
    assert engine.step() is None  # it may rest for any time
    process = engine.worker.process
    process.send_signal(signal.SIGSTOP)
    eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    engine.add(Request([0], 4, SamplingParams()))
    assert engine.seconds_until_work() == 10
    now.append(111)
    with pytest.raises(bentobelt.Unavailable, match="stuck for over 10 s"):
        engine.step()
    assert process.returncode == -signal.SIGKILL
