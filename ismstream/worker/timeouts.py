"""Puts a time limit on users' code."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class _Stop(BaseException):
    """Not an Exception, so that a handler's own `except` lets it through."""


def call_within(seconds: float, action: Callable[[], T], interrupt: Callable[[], None]) -> Future[T]:
    """Run `action` in a thread. The result is not done if the time has run out.

    The thread is then told to stop, and abandoned. Python code ends at once, and a blocking call when it returns.
    """
    result: Future[T] = Future()

    def run() -> None:
        with suppress(_Stop):
            try:
                result.set_result(action())
            except Exception as error:
                result.set_exception(error)

    (thread := threading.Thread(target=run, name="mapping", daemon=True)).start()
    if wait([result], seconds).done:
        return result
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Stop))
    interrupt()
    return Future()
