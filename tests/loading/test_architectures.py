import re

import pytest

from benchmarks.servers import ROOT
from tests import tiny as models
from tests.loading.architectures import ARCHITECTURES
from tests.loading.checks import assert_matches, loaded


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches_transformers_alone_and_in_a_mixed_batch(name, tmp_path):
    path, changes = ARCHITECTURES[name]
    model = models.build(name.partition("/")[0], **changes)
    ours = loaded(models.save(model, tmp_path))
    assert ours.path == path
    assert_matches(ours.decoder, model)


def test_the_manual_lists_each_architecture_with_its_path():
    rows = re.findall(r"^\| (tuned|paged|plain) \| (`.*)\|$", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    listed = {(name, path) for path, row in rows for name in re.findall(r"`(\w+)`", row)}
    assert listed >= {(name, path) for name, (path, _) in ARCHITECTURES.items() if "/" not in name}
