from bentobelt.families import llama
from bentobelt.families.config import rotary_of
from bentobelt.kernels.cpu import isa
from bentobelt.loading import paths
from tests import tiny as models
from tests.loading.architectures import ARCHITECTURES
from tests.loading.checks import loaded


def test_the_probe_notices_a_tuned_path_that_is_subtly_wrong(tmp_path, monkeypatch):
    model = models.build("llama", **ARCHITECTURES["llama/llama3"][1])
    unscaled = models.build("llama", rope_parameters={"rope_type": "default", "rope_theta": 100.0}).config
    monkeypatch.setattr(llama, "rotary_of", lambda _, index: rotary_of(unscaled, index))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert loaded(models.save(model, tmp_path)).path == "paged"
    monkeypatch.setattr(paths, "choose", None)
    assert loaded(tmp_path).path == "paged", "the result is cached"


def test_a_probe_that_failed_by_chance_is_tried_again_and_other_hardware_has_its_own_result(tmp_path, monkeypatch):
    def no_threads(*_):
        raise RuntimeError("can't start new thread")

    folder = models.save(models.build("llama"), tmp_path / "model")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with monkeypatch.context() as failing:
        failing.setattr(paths, "load_program", no_threads)
        assert loaded(folder).path == "paged"
    assert loaded(folder).path == "tuned"
    monkeypatch.setattr(isa, "FEATURES", isa.FEATURES | {"one more"})
    assert loaded(folder).path == "tuned"
    assert len(list(tmp_path.rglob("models/*"))) == 2
