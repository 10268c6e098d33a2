"""Gives the watcher a moment on the main thread now and then, for loops that call nothing of ours."""

from __future__ import annotations

import _thread
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType

from gradhound._watcher.runtime import torch_api
from gradhound._watcher.session.guard import hide_this_thread

_INTERVAL_SECONDS = 0.2

Sample = Callable[[], tuple[float, bool]]
"""Runs on the heartbeat's thread. Gives the seconds until its next call, and whether a tick is wanted at once."""

_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
# Not a ctypes callback: a Ctrl-C that lands in one of those reaches the program as SystemError.
_IS_TRUE = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)


class _Tick:
    """The interpreter's queue holds no reference, so there is one of these and it lives for ever."""

    action: Callable[[FrameType], None] | None = None
    waiting = False

    def __bool__(self) -> bool:
        try:
            if self.action is not None and (frame := sys._getframe().f_back) is not None:
                self.action(frame)
        finally:
            # Not sooner: on Python 3.11, a traced thread spins for ever on a call that was queued during another.
            self.waiting = False
        return False


_TICK = _Tick()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_TICK))
torch_api.never_compile(_Tick.__bool__)


class Heartbeat:
    """A bare thread, so that `threading.enumerate()` does not show it."""

    def __init__(self, action: Callable[[FrameType], None], sample: Sample) -> None:
        self.is_wanted = False  # but not yet started
        self._action, self._sample = action, sample
        self._task: list[str] = []  # where Linux lists the thread
        self._locks: tuple[_thread.LockType, _thread.LockType] | None = None

    def start(self) -> None:
        self.is_wanted = False
        if self._locks is None:
            self._locks = stop, done = _thread.allocate_lock(), _thread.allocate_lock()
            stop.acquire()
            done.acquire()
            _TICK.action, _TICK.waiting = self._action, False
            _thread.start_new_thread(_beat, (stop, done, self._task, self._sample))

    def stop(self) -> None:
        self.is_wanted = False
        if self._locks is not None:
            (stop, done), self._locks = self._locks, None
            _TICK.action = None
            stop.release()
            done.acquire(timeout=1)
            # Until the system has ended it too, Python would warn about a fork.
            task, deadline = self._task.pop() if self._task else "", time.monotonic() + 1
            while os.access(task, os.F_OK) and time.monotonic() < deadline:
                time.sleep(0.0002)


def _beat(stop: _thread.LockType, done: _thread.LockType, task: list[str], sample: Sample) -> None:
    hide_this_thread()
    task.append(f"/proc/self/task/{_thread.get_native_id()}")
    if hasattr(signal, "pthread_sigmask"):  # a signal delivered here would not wake the main thread
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    next_tick = next_sample = time.monotonic() + _INTERVAL_SECONDS
    is_sampling_often = False  # otherwise a sample waits for a tick, as waking is most of the cost
    while not stop.acquire(
        timeout=max(0, min(next_tick, next_sample if is_sampling_often else next_tick) - time.monotonic())
    ):
        now, is_wanted = time.monotonic(), False
        if now >= next_sample:
            try:
                pause, is_wanted = sample()
            except Exception:  # the program changed something under it, and only this sample is lost
                pause = _INTERVAL_SECONDS
            next_sample, is_sampling_often = now + pause, pause < _INTERVAL_SECONDS
        if now >= next_tick or is_wanted:
            next_tick = now + _INTERVAL_SECONDS
            if not _TICK.waiting:
                _TICK.waiting = _add_pending_call(_IS_TRUE, _TICK) == 0
    done.release()
