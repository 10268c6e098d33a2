"""The few places where the watcher is patched into torch and Python."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from gradhound._stand_in import stand_in
from gradhound._watcher.runtime import torch_api
from gradhound._watcher.session.events import Events
from gradhound._watcher.session.fast_path import Function
from gradhound._watcher.session.guard import hide_own_frame

ErrorEvent = Callable[[FrameType, BaseException | None], None]


class Patches:
    def __init__(self, events: Events, error_ends_thread: ErrorEvent, program_exits: ErrorEvent) -> None:
        self._events, self._error_ends_thread, self._program_exits = events, error_ends_thread, program_exits
        self._undo: list[Callable[[], None]] = []
        self._handles: list[Any] = []

    def install(self) -> None:
        events, attempt, fast_path = self._events, self._events.attempt, self._events.fast_path

        def optimizer_built(frame: FrameType, optimizer: Optimizer, *_: Any) -> None:
            attempt(events.optimizer_built, frame, optimizer)

        def module_copied(frame: FrameType, module: nn.Module, *_: Any) -> None:
            if torch_api.own_parameters(module):
                attempt(events.module_copied, frame, module)

        def workers_started(frame: FrameType, key: int, pids: tuple[int, ...]) -> None:
            attempt(events.workers_started, frame, pids)

        def loader_made(frame: FrameType, loader: object, *_: Any) -> None:
            attempt(events.loader_made, frame, loader)

        def loader_started(frame: FrameType, iterator: object, loader: object = None, *_: Any) -> None:
            attempt(events.loader_started, loader)

        def thread_died(frame: FrameType, *details: Any) -> None:
            attempt(self._error_ends_thread, frame, getattr(next(iter(details), None), "exc_value", None))

        def registered(module: nn.Module, name: str, value: object) -> None:
            if not is_compiling():
                attempt(events.module_gets, sys._getframe(1), module, name, value)

        torch_api.never_compile(registered)
        before_step, after_step = fast_path.around_optimizer_step(events.optimizer_steps, events)
        around_backward = functools.partial(fast_path.around_backward, events=events)
        self._patch(torch_api.BACKWARD_OWNER, torch_api.BACKWARD_NAME, around_backward)
        self._patch(Optimizer, "__init__", _then(optimizer_built))
        self._patch(nn.Module, "__setstate__", _then(module_copied))
        self._patch(nn.Module, "train", self._after_mode_change)
        self._patch(DataLoader, "__init__", _then(loader_made))
        self._patch(torch_api.LOADER_ITERATOR, "__init__", _then(loader_started))
        self._patch(threading, "excepthook", _then(thread_died))
        if hasattr(torch_api.WORKERS_OWNER, torch_api.WORKERS_NAME):
            self._patch(torch_api.WORKERS_OWNER, torch_api.WORKERS_NAME, _then(workers_started))
        self._handles = [
            register_optimizer_step_pre_hook(before_step),
            register_optimizer_step_post_hook(after_step),
            module_hooks.register_module_parameter_registration_hook(registered),
            module_hooks.register_module_module_registration_hook(registered),
        ]

    def watch_exits(self) -> None:
        """Hydra, `mp.spawn` and many scripts print an error and call `sys.exit(1)`. By atexit, the error is gone."""
        self._patch(sys, "exit", self._before_exit)

    def remove(self, *, from_callback: bool = False) -> None:
        """Inside a callback torch may be iterating over its hooks, so those stay, and go quiet."""
        while self._undo:
            self._undo.pop()()
        while self._handles and not from_callback:
            self._handles.pop().remove()

    def _patch(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        function = wrap(original)
        torch_api.never_compile(function, nor_callees=False)
        wrapper = stand_in(function, original)
        setattr(owner, name, wrapper)
        if is_built_in := isinstance(original, BuiltinFunctionType):
            _rebind(name, original, wrapper)

        def undo() -> None:
            if getattr(owner, name) is wrapper:  # otherwise someone has wrapped ours, which stays and goes quiet
                setattr(owner, name, original)
                if is_built_in:
                    _rebind(name, wrapper, original)

        self._undo.append(undo)

    def _after_mode_change(self, original: Function) -> Function:
        """Not by `_then`, which is three times as dear: a module passes the call on to each of its parts."""
        events, when_to_trace, fast_path = self._events, self._events.when_to_trace, self._events.fast_path

        def changed(frame: FrameType, module: nn.Module) -> None:
            try:
                if fast_path.is_allowed and when_to_trace.accepts_mode(frame, module):
                    return
            except Exception as error:
                events.caught(error)
            events.attempt(events.mode_changed, frame, module)

        def train(self: nn.Module, mode: bool = True) -> Any:
            try:
                result = original(self, mode)
            except BaseException as error:
                hide_own_frame(error)
                raise
            if (
                not is_dynamo_compiling()
                and sys._getframe(1).f_code is not torch_api.MODULE_TRAIN
                and not is_compiling()
            ):
                changed(sys._getframe(1), self)
            return result

        torch_api.never_compile(changed)
        return train

    def _before_exit(self, original: Function) -> Function:
        events = self._events

        def exit_(*status: Any, **keywords: Any) -> Any:
            if status and status[0] is not None and (type(status[0]) is not int or status[0]):
                events.attempt(self._program_exits, sys._getframe(1), sys.exception())
            try:
                return original(*status, **keywords)
            except BaseException as error:
                hide_own_frame(error)
                raise

        return exit_


def _rebind(name: str, old: Function, new: Function) -> None:
    """After `from sys import exit`, and for `threading.__excepthook__`, so that `is` and pickle find one object."""
    names = {name, f"__{name}__", old.__name__}
    for space in [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]:
        for each in names:
            if space.get(each) is old:
                space[each] = new


def _then(event: Function) -> Callable[[Function], Function]:
    """Calls `event` with the caller's frame and the positional arguments, after the original has returned."""
    torch_api.never_compile(event)

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                hide_own_frame(error)
                raise
            if args and not is_compiling():
                event(sys._getframe(1), *args)
            return result

        return wrapper

    return wrap
