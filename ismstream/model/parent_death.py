"""Runs a command that dies with its parent, even if that is killed: parent_death.py PARENT_ID COMMAND..."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def dying_with_parent(*command: str) -> list[str]:
    """Start the result from the main thread: Linux takes the starting thread for the parent."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]


def die_with(parent: int) -> bool:
    """False if it has died already."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return os.getppid() == parent


if __name__ == "__main__" and die_with(int(sys.argv[1])):
    os.execvp(sys.argv[2], sys.argv[2:])
