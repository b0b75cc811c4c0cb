from bentobelt import Runner, Settings
from bentobelt.runtime.calls.pacing import Pacing
from tests.runtime.runnables import Shared
from tests.waiting import eventually


def test_batches_are_cut_only_while_a_stream_is_open_on_their_device():
    with Runner(Shared, settings=Settings(target_gap_ms=1e-6)) as runner:
        assert set(runner.sizes.run([0] * 64)) == {64}
        stream = runner.endless.stream()
        next(stream)
        assert runner.sizes.run([0] * 64)[0] == 1  # later ones follow what the first has cost
        stream.close()
        eventually(lambda: set(runner.sizes.run([0] * 64)) == {64})


def test_busy_methods_divide_half_of_the_gap_among_them():
    pacing = Pacing(0.2)
    with pacing.stream():
        assert [pacing.batch_seconds(slot) for slot in "aba"] == [0.1, 0.05, 0.05]
        pacing.rest("b")
        assert pacing.batch_seconds("a") == 0.1
