"""Follows the user's lines on one thread, and recognises turns of loops that never call backward."""

from __future__ import annotations

import importlib._bootstrap
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

from gradhound._capture.records import LoopKind
from gradhound._diagnose import plan
from gradhound._watcher import bounded_calls, torch_api
from gradhound._watcher.graph import Provenance
from gradhound._watcher.sites import Site, UserCode, frames_from
from gradhound._watcher.sweeper import Sweeper
from gradhound._watcher.variables import variable

_IMPORTS: Any = importlib._bootstrap
_IMPORT_CODE = _IMPORTS._find_and_load_unlocked.__code__
_MODULE_CALL = torch_api.MODULE_CALL
_ENDS_OF_ITERATION = (StopIteration, StopAsyncIteration, GeneratorExit)
_LINE_WORK, _TURN_WORK = 3, 20


class Turn(NamedTuple):
    kind: LoopKind
    site: Site
    steps: int
    is_first: bool  # since the program entered this loop


class Instance:
    """One run of a loop, from its entry to its exit."""

    def __init__(self) -> None:
        self.modules: set[int] = set()
        self.turns = 0
        self.uncounted = 0  # the first turn is only known to be a step once the second repeats it


class Listener(Protocol):
    def left(self, site: Site, frame: FrameType) -> None:
        """The program ran at `site`, and is now moving on."""

    def line(self, scope: Scope, frame: FrameType, jumped_back: bool) -> None: ...
    def returning(self, scope: Scope, frame: FrameType, value: object) -> None: ...
    def module_called(self, module: object, site: Site, frame: FrameType, outermost: bool) -> None: ...
    def module_returned(self, value: object, site: Site) -> None: ...
    def raised(self, site: Site) -> None: ...
    def turned(self, turn: Turn, frame: FrameType) -> None: ...
    def check_budget(self) -> None: ...
    def guard(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Runs `work` so that its errors never reach the program."""


class Progress(NamedTuple):
    module_calls: int
    nodes: int
    backwards: int
    weights_made: int


class Scope:
    """The trace function of one frame of the user's. It must not refer to the frame."""

    def __init__(self, tracer: Tracer, prefix: Site, in_module: bool) -> None:
        self.tracer = tracer
        self.prefix = prefix
        self.site = prefix
        self.in_module = in_module
        self.caller_line = tracer.line_count
        self.entered = tracer.progress()
        self.offset = -1
        self.visits: dict[int, Progress] = {}
        self.loops: dict[int, Instance] = {}
        self.statement: Any = None  # the listener's notes on the statement in progress

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        tracer = self.tracer
        if event == "line":
            tracer.listener.guard(tracer.on_line, self, frame)
        elif event == "return":
            tracer.listener.guard(tracer.on_return, self, frame, value)
        elif event == "exception" and not issubclass(value[0], _ENDS_OF_ITERATION):
            tracer.listener.guard(tracer.listener.raised, self.site)


class Tracer:
    def __init__(self, user: UserCode, provenance: Provenance, listener: Listener) -> None:
        self.listener = listener
        self.site: Site = ()
        self.work = 0
        self.work_at_last_forward = 0
        self.next_check = 0
        self.line_count = 0
        self.backwards = self.weights_made = 0
        self.thread: int | None = None
        self.sweeper = Sweeper()
        self._user = user
        self._provenance = provenance
        self._clock = self._first_clock = torch_api.sequence_number()
        self._modules: list[int] = []
        self._module_depth = 0
        self._called_since_line = False  # a module, since the last of the user's lines
        self._callbacks: dict[Site, tuple[tuple[int, int], int]] = {}
        self._import_lock: weakref.ref[Any] | None = None
        self._hook = self._on_call

    @property
    def running_here(self) -> bool:
        return self.thread == threading.get_ident()

    @property
    def has_seen_forward(self) -> bool:
        return bool(self._modules) or self._clock != self._first_clock or self.backwards > 0

    @property
    def is_in_module(self) -> bool:
        return self._module_depth > 0

    def can_start(self) -> bool:
        """A debugger's or coverage tool's tracer is never replaced."""
        return sys.gettrace() in (None, self._hook)

    def start(self, frame: FrameType) -> None:
        """Tracing begins at the next `resume()`."""
        self.thread = threading.get_ident()
        self.work = self.work_at_last_forward = self.next_check = 0
        self._modules, self._callbacks = [], {}
        self._adopt(frame)

    def _adopt(self, innermost: FrameType) -> None:
        self._import_lock = None
        self._clock = torch_api.sequence_number()
        self.site, self._module_depth, self._called_since_line = (), 0, False
        for frame in reversed(list(frames_from(innermost))):
            code = frame.f_code
            if code is _MODULE_CALL:
                self._module_depth += 1
                frame.f_trace, frame.f_trace_lines = self._on_module_event, False
            elif self._user[code.co_filename]:
                scope = self._scope(frame)
                scope.offset = frame.f_lasti
                self.site = scope.site = (*scope.prefix, (code.co_filename, frame.f_lineno, code.co_qualname))
                frame.f_trace = scope

    def stop(self) -> None:
        if self.running_here:
            self.note_nodes()
            self.pause()
            for frame in frames_from(sys._getframe()):
                if type(frame.f_trace) is Scope or frame.f_trace == self._on_module_event:
                    frame.f_trace, frame.f_trace_lines = None, True
        elif self.thread is not None:
            self.sweeper.ask()
        self.thread = self._import_lock = None

    def pause(self) -> None:
        if sys.gettrace() is self._hook:
            sys.settrace(None)

    def resume(self) -> None:
        if self.running_here and self._import_lock is None and sys.gettrace() is None:
            sys.settrace(self._hook)

    def rejoin(self, frame: FrameType) -> None:
        """Picks up again when the program does real work in the middle of an import."""
        if self.running_here and self._import_lock is not None:
            self._adopt(frame)

    def progress(self) -> Progress:
        return Progress(len(self._modules), torch_api.sequence_number(), self.backwards, self.weights_made)

    def note_nodes(self) -> None:
        clock = torch_api.sequence_number()
        if clock != self._clock:
            if self.site:
                self._provenance.add(self._clock, clock, self.site)
            self._clock, self.work_at_last_forward = clock, self.work

    def _scope(self, frame: FrameType) -> Scope:
        in_module = self._module_depth > 0 or frame.f_code.co_name == "forward" or bounded_calls.is_inside()
        return Scope(self, self.site, in_module)

    def _on_call(self, frame: FrameType, event: str, value: object) -> Any:
        self.work += 1
        code = frame.f_code
        if code is _MODULE_CALL:
            self.work_at_last_forward = self.work  # which is all that a library's calls to its parts tell
            is_notable = not self._called_since_line or self._is_own_call(frame)
        else:
            is_notable = code is _IMPORT_CODE or self._user[code.co_filename]
        if self.thread is None:
            self.pause()
        elif is_notable or self.work > self.next_check:
            return self.listener.guard(self._enter, frame)
        return None

    def _enter(self, frame: FrameType) -> Any:
        code = frame.f_code
        if not self._goes_on():
            return None
        if code is _IMPORT_CODE:
            self._sit_out_import(frame)
        elif code is _MODULE_CALL:
            module, self._called_since_line = variable(frame, "self"), True
            self._modules.append(id(module))
            if self._is_own_call(frame):
                self.listener.module_called(module, self.site, frame, not self._module_depth)
            self._module_depth += 1
            frame.f_trace_lines = False
            return self._on_module_event
        elif self._user[code.co_filename]:
            self._leave(frame)
            scope = frame.f_trace
            if type(scope) is Scope and scope.tracer is self:  # a generator resumes
                scope.site = self.site = (*self.site, *scope.site[len(scope.prefix) :])
                scope.prefix, scope.caller_line = scope.site[:-1], self.line_count
                return scope
            return self._scope(frame)
        return None

    def _goes_on(self) -> bool:
        if self.running_here and self.work > self.next_check:
            self.listener.check_budget()
        if not self.running_here:
            self.pause()
        return self.running_here

    def _sit_out_import(self, frame: FrameType) -> None:
        """Imports are slow to trace. A module's import lock dies when its import ends."""
        reference = _IMPORTS._module_locks.get(variable(frame, "name"))
        lock = reference and reference()
        if lock is not None:
            self._import_lock = weakref.ref(lock, self._import_ended)
            self.pause()

    def _import_ended(self, lock: object) -> None:
        self._import_lock = None
        self.resume()

    def _on_module_event(self, frame: FrameType, event: str, value: object) -> None:
        if event == "return":
            self.listener.guard(self._module_returns, frame, value)

    def _module_returns(self, frame: FrameType, value: object) -> None:
        self._module_depth = max(0, self._module_depth - 1)
        if self.running_here and self._is_own_call(frame):
            self.note_nodes()
            self.listener.module_returned(value, self.site)

    def _is_own_call(self, frame: FrameType) -> bool:
        """Not one of the calls that a library's module makes to its parts."""
        return not self._module_depth or bool(frame.f_back and self._user[frame.f_back.f_code.co_filename])

    def _leave(self, frame: FrameType) -> None:
        self.work += _LINE_WORK
        self._called_since_line = False
        self.note_nodes()
        self.listener.left(self.site, frame)

    def on_line(self, scope: Scope, frame: FrameType) -> None:
        if not self._goes_on():
            return
        self._leave(frame)
        self.line_count += 1
        code, line = frame.f_code, frame.f_lineno
        # Only a jump back gives a second event in a row for one line, as in a comprehension.
        is_same_line = scope.site != scope.prefix and scope.site[-1][1] == line
        jumped_back, scope.offset = is_same_line or frame.f_lasti <= scope.offset, frame.f_lasti
        self.listener.line(scope, frame, jumped_back)
        self.site = scope.site = (*scope.prefix, (code.co_filename, line, code.co_qualname))
        before, scope.visits[line] = scope.visits.get(line), self.progress()
        if not jumped_back:
            scope.loops.pop(line, None)
        elif before is not None:
            self._jumped_back(scope.loops.setdefault(line, Instance()), scope, before, scope.visits[line], frame)

    def _jumped_back(self, loop: Instance, scope: Scope, before: Progress, now: Progress, frame: FrameType) -> None:
        if now.backwards != before.backwards or torch_api.in_backward() or torch_api.in_compiler():
            return
        kind: LoopKind = "plain"
        steps = 1
        if now.module_calls != before.module_calls:
            # A loop over data calls the same module again, and a search makes a new one. One over layers does neither.
            first = self._modules[before.module_calls]
            if first in loop.modules or now.weights_made != before.weights_made:
                kind, steps, loop.uncounted = "forward", 1 + loop.uncounted, 0
            else:
                loop.uncounted = int(not loop.modules)
                loop.modules.add(first)
                if loop.uncounted:
                    return
        elif now.nodes != before.nodes:
            kind = "operations"
        elif now.weights_made != before.weights_made:  # a model is being built
            return
        if scope.in_module and (kind == "plain" or now.nodes == before.nodes):
            return
        loop.turns += 1
        if kind == "plain" and loop.turns > plan.PLAIN_LOOP_STEPS:
            return
        self.work += _TURN_WORK
        self.listener.turned(Turn("layers" if scope.in_module else kind, self.site, steps, loop.turns == 1), frame)

    def on_return(self, scope: Scope, frame: FrameType, value: object) -> None:
        if not self.running_here:
            return
        self._leave(frame)
        self.listener.returning(scope, frame, value)
        self.site, self.line_count = scope.prefix, scope.caller_line
        if self._is_callback(scope, frame):
            code = frame.f_code
            site = (*self.site, (code.co_filename, code.co_firstlineno, code.co_qualname))
            moment = (scope.caller_line, self.backwards)
            earlier, calls = self._callbacks.get(site, (None, 0))
            calls = calls + 1 if earlier == moment else 1
            self._callbacks[site] = (moment, calls)
            if calls > 1:
                self.listener.turned(Turn("forward", site, 1 + (calls == 2), calls == 2), frame)

    def _is_callback(self, scope: Scope, frame: FrameType) -> bool:
        """A library has called a function of the user's that ran a forward pass, such as `validation_step`."""
        code, now = frame.f_code, self.progress()
        if scope.in_module or code.co_name.startswith(("__", "<")) or code.co_flags & inspect.CO_GENERATOR:
            return False
        if now[:2] == scope.entered[:2] or now.backwards != scope.entered.backwards or torch_api.in_backward():
            return False
        if torch_api.in_compiler():
            return False
        return frame.f_back is not None and not self._user[frame.f_back.f_code.co_filename]


for _callback in (Scope.__call__, Tracer._on_call, Tracer._on_module_event, Tracer._import_ended):
    torch_api.never_compile(_callback)
