"""Starting a worker process that cannot outlive its server, and ending it."""

import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from bentobelt.machine import child_environment
from bentobelt.runtime.calls.loops import Command
from bentobelt.runtime.replicas.processes.channel import VARIABLE

# Not by `multiprocessing`, which would run the caller's own script again.
PROGRAM = "from bentobelt.runtime.replicas.processes.host import main; main()"
# A worker also ends at the end of its socket, but cannot read that while it loads, or while C code holds the GIL.
DIE_WITH_PARENT = """
import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


def plain_command(_: int = 0) -> Command:
    """Of a worker that imports only what its Runnable needs."""
    log_level = logging.getLogger("bentobelt").getEffectiveLevel()
    return Command([sys.executable, "-P", "-c", PROGRAM, str(log_level)], child_environment())


def spawn(command: Command, connection: socket.socket) -> subprocess.Popen[bytes]:
    """On Linux it is killed when the calling thread ends. It has a session of its own, so Ctrl-C does not reach it."""
    prefix = [sys.executable, "-I", "-S", "-c", DIE_WITH_PARENT, str(os.getpid())] if sys.platform == "linux" else []
    return subprocess.Popen(
        [*prefix, *command.arguments],
        cwd=command.folder,
        stdin=subprocess.DEVNULL,
        pass_fds=[connection.fileno()],
        env={**command.environment, VARIABLE: str(connection.fileno())},
        start_new_session=True,
    )


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """The processes that it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
