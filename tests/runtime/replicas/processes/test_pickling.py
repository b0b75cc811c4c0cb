import io
import threading

import numpy as np
import PIL.Image
import pytest
import torch
from bentoml.exceptions import InvalidArgument

from bentobelt.errors import InvalidRow, RateLimited
from bentobelt.runtime.replicas.processes.pickling import dumps, loads


def crossed(value):
    return loads([bytearray(part) for part in dumps(value)])


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_an_arrays_memory_is_copied_on_neither_side(make):
    whole = make((100, 1000))
    pickled, memory = dumps({"rows": whole[10:20]})
    assert (len(pickled) < 1000, len(memory)) == (True, whole[10:20].nbytes)
    arrived = loads([pickled, memory])["rows"]
    whole[10, 0] = 7
    assert arrived[0, 0] == 7


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(12.0).view(3, 4).T,
        torch.arange(12)[3:4:5],
        torch.arange(3).bfloat16(),
        torch.tensor(True),
        torch.ones(0, 3),
        torch.ones(2, requires_grad=True) * 2,
        torch.tensor([1 + 2j]).conj(),
        torch.eye(3).to_sparse(),
    ],
    ids=range(8),
)
def test_a_tensor_keeps_its_values_shape_and_type(tensor):
    torch.testing.assert_close(crossed(tensor), tensor.detach(), atol=0, rtol=0)


def test_an_image_crosses_undecoded_and_a_decoded_one_keeps_its_changes():
    file = io.BytesIO()
    PIL.Image.linear_gradient("L").save(file, "PNG")
    image = PIL.Image.open(file)
    assert len(dumps(image)[0]) < len(file.getvalue()) + 200
    arrived = crossed(image)
    assert (arrived.format, arrived.tobytes()) == ("PNG", image.tobytes())
    image.putpixel((0, 0), 99)
    assert crossed(image).getpixel((0, 0)) == 99


@pytest.mark.parametrize(
    "error",
    [
        KeyError("a"),
        OSError(2, "gone", "x"),
        InvalidArgument("no"),
        InvalidRow("texts", 3, "long"),
        RateLimited("x", 9),
    ],
)
def test_an_exception_keeps_its_type_message_and_attributes(error):
    (arrived,) = crossed([error])
    assert (type(arrived), str(arrived), vars(arrived)) == (type(error), str(error), vars(error))


def test_an_exception_that_cannot_cross_comes_as_text_with_its_traceback():
    error = ValueError("no memory")
    error.lock = threading.Lock()
    with pytest.raises(ValueError, match="no memory"):
        raise error
    arrived = crossed(error)
    assert (type(arrived), str(arrived)) == (RuntimeError, "ValueError: no memory")
    assert "raise error" in arrived.__notes__[0]
