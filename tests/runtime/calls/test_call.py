import threading

import pytest

from bentobelt import Unavailable
from bentobelt.runtime.calls.call import Call
from bentobelt.runtime.declaration import Method


def test_a_cancel_keeps_its_error_when_the_work_ends_at_that_moment():
    call = Call(Method(lambda self: None), (), {})

    class WorkEndsOnRelease:
        """Stands in for the lock, and lets the work look at the call whenever that is released."""

        def __enter__(self):
            pass

        def __exit__(self, *_):
            if call.cancelled:
                call._lock = threading.Lock()
                call.end()

    call._lock = WorkEndsOnRelease()
    call.cancel(Unavailable("stuck"))
    with pytest.raises(Unavailable, match="stuck"):
        call.read()
