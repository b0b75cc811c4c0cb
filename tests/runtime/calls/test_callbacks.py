import threading

import pytest

import bentobelt


def test_callback_code_streams_on_the_same_thread_and_can_be_cancelled():
    log = []

    def work(emit):
        try:
            for index in range(100):
                emit((index, threading.get_ident()))
        except Exception:
            log.append("swallowed")
        finally:
            log.append(index)

    first, second = bentobelt.stream_callbacks(work), bentobelt.stream_callbacks(work)
    assert [next(first), next(second), next(first)] == [(index, threading.get_ident()) for index in (0, 0, 1)]
    first.close()
    assert (len(list(second)), log) == (99, [1, 99])
    with pytest.raises(ZeroDivisionError):
        list(bentobelt.stream_callbacks(lambda emit: 1 / 0))
