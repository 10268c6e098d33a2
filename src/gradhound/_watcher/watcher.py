"""Receives the program's steps and its end, and hands them to the parts."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from gradhound._capture.records import Blind, End
from gradhound._diagnose import plan
from gradhound._watcher import bounded_calls, torch_api
from gradhound._watcher.backwards import Backwards, Call
from gradhound._watcher.clock import LoopState
from gradhound._watcher.guard import Guard
from gradhound._watcher.heap.search import running_frames
from gradhound._watcher.heartbeat import Heartbeat
from gradhound._watcher.hooks import Hooks
from gradhound._watcher.memory_limit import MemoryLimit
from gradhound._watcher.outlet import Outlet, Sink
from gradhound._watcher.parts import Parts
from gradhound._watcher.postmortem.coroner import Coroner, frames_of
from gradhound._watcher.scouts import Scouts
from gradhound._watcher.sites import UserCode
from gradhound._watcher.step_limit import StepLimit
from gradhound._watcher.tracer import Turn
from gradhound._watcher.training import Training
from gradhound._watcher.vigil import Vigil

_FLUSH_SECONDS = (0.5, 10.0)
_FLUSH_SHARE = 0.1  # of the run, which is how stale the step count may be after a kill
_FLUSHED_FIRST_STEPS = 8


@dataclass(frozen=True)
class Options:
    folder: str
    command: tuple[str, ...] = ()
    deep: bool = False
    steps: int | None = None
    at_step_limit: Callable[[], None] | None = None
    memory_limit: MemoryLimit | None = None


class Watcher:
    def __init__(self, options: Options, sink: Sink) -> None:
        self.outlet = Outlet(sink, options.folder, options.command, options.deep, options.memory_limit is not None)
        self.options = options
        user = UserCode(torch.__file__)
        self._guard = Guard(user, lambda: self._parts.audit.close(), self._fail)  # half-written notes are dropped
        self.guard: Callable[..., Any] = self._guard.run
        self.caught: Callable[[BaseException], None] = self._guard.caught
        self._parts = Parts(self, user, self.outlet.emit)
        self.reader = self._parts.reader
        self._backwards = Backwards(self._parts)
        self._coroner = Coroner(self._parts, options.memory_limit)
        self._vigil = Vigil(self._parts)
        self._training = Training(self._parts)
        self._hooks = Hooks(self, self._training, self._parts.coasting)
        self.heartbeat = Heartbeat(self._tick)
        self._sweeper = self._parts.audit.tracer.sweeper
        self._scouts = Scouts(self._forward_on_new_thread, self._sweeper)
        self._fatal: End | None = None  # an error that ended another thread
        self._limit = StepLimit(self._parts, options.steps) if options.steps else None
        self._next_flush = 0.0
        self._started = time.monotonic()
        self._parts.audit.endless = options.deep or options.memory_limit is not None  # a rehearsal is slow anyway
        self._parts.audit.counts_steps = options.steps is not None

    @property
    def stopped(self) -> bool:
        return self._guard.stopped

    def start(self, frame: FrameType, *, announce: bool, asleep: bool = False) -> None:
        """Unannounced, it writes nothing until the first step. Asleep, it traces nothing until the first backward."""
        self._hooks.install()
        if self.options.command:  # the whole process is watched
            self._hooks.watch_exits()
        if not asleep:
            self.heartbeat.start()
            self._scouts.install()
            self.attempt(self._parts.audit.open, frame, plan.FIRST_AUDIT_WORK)
        if announce:
            self.attempt(self.outlet.open)

    def attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """`guard`, for a call from the program: our own work must not be traced."""
        if self._guard.is_interrupted:
            return None
        tracer = self._parts.audit.tracer
        tracer.pause()
        try:
            return self.guard(self._up_to_date, work, arguments)
        finally:
            tracer.resume()

    def _up_to_date(self, work: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        coasting = self._parts.coasting
        coasting.is_allowed = False
        if self.heartbeat.is_wanted:
            self.heartbeat.start()
        if coasted := self._parts.clock.catch_up():
            self._parts.audit.walked_since, self._parts.audit.tracer.backwards = coasted.clock, coasted.number
        result = work(*arguments)
        if self._sweeper.due is not None and not self._parts.audit.is_open:
            self._sweeper.sweep()
        is_wanted = self.stopped or self._limit or self._coroner.has_open_case or time.monotonic() >= self._next_flush
        coasting.is_allowed = self._parts.are_idle and not is_wanted
        return result

    def _fail(self, detail: str) -> None:
        with contextlib.suppress(Exception):
            if sys.stderr is not None:
                print(f"gradhound: watching has stopped, and the program goes on. {detail}", file=sys.stderr)
        with contextlib.suppress(Exception):
            self.outlet.emit(End("", "watcher-failed", detail))
        self.detach(from_callback=True)

    def detach(self, *, from_callback: bool = False) -> None:
        self._guard.stopped = True
        self._parts.coasting.is_allowed = False
        self.heartbeat.stop()
        self._scouts.remove()
        with contextlib.suppress(Exception):
            self._parts.audit.tracer.stop()
            self._sweeper.sweep(at_once=True)
            self._parts.wasted.stop()
            self._hooks.remove(from_callback=from_callback)

    def flush(self, frame: FrameType) -> None:
        parts = self._parts
        now = time.monotonic()
        shortest, longest = _FLUSH_SECONDS
        self._next_flush = now + min(longest, max(shortest, _FLUSH_SHARE * (now - self._started)))
        for loop in parts.clock.loops.values():
            if loop.written_steps != loop.steps and (loop.kind != "plain" or loop.readings):
                loop.written_steps = loop.steps
                self.outlet.emit(loop.record(parts.clock.allocators.capacity()))
        starved = parts.starvation.records(lambda weights: parts.surveyor.name_weights(frame, weights))
        for record in [*starved, *parts.wasted.records()]:
            self.outlet.emit(record)

    def finish(
        self, frame: FrameType, error: BaseException | None, only_for: Sink | None = None, *, at_limit: bool = False
    ) -> None:
        """The last evidence, while the program's variables still exist."""
        if not self.outlet.is_open and error is None:
            return
        failure = self._examine(frame, error) if error else ""
        if not failure:
            self._parts.surveyor.finish(_frames_around(frame, error))
        ran_to_its_end = not (error or at_limit) and only_for in (None, self.outlet.sinks[0])
        self._parts.settle_ledger((lambda site: True) if ran_to_its_end else self._coroner.past_use)
        self.flush(frame)
        end = self._fatal or End("", "step-limit" if at_limit else "finished")
        if error is not None and (failure or not self._fatal):
            how = "interrupted" if isinstance(error, KeyboardInterrupt) else "exception"
            end = End("", how, type(error).__name__, failure)  # type: ignore[arg-type]
        (only_for or self.outlet.emit)(end)

    def _examine(self, frame: FrameType, error: BaseException) -> str:
        """Returns the key of the record that explains the error, if one does."""
        frames = _frames_around(frame, error)
        failure = self._coroner.explain_end(error, frames)
        if failure:
            self.outlet.open()
            self._parts.surveyor.finish(frames)
            self._parts.settle_ledger(self._coroner.past_use)
        return failure

    def add_listener(self, frame: FrameType, sink: Sink) -> None:
        self.outlet.open()
        self.outlet.sinks.append(sink)
        sink(self.outlet.process)
        self._parts.audit.open(frame, plan.FIRST_AUDIT_WORK)

    def catch_up(self, frame: FrameType) -> None:
        self._parts.surveyor.publish()
        self._parts.settle_ledger()
        self.flush(frame)

    def _turn(self, loop: LoopState, frame: FrameType, steps: int = 1) -> None:
        parts = self._parts
        if loop.steps == 0 and loop.kind != "plain":
            if torch.utils.data.get_worker_info() is not None:  # a DataLoader's worker neither writes nor prints
                self.detach(from_callback=True)
                return
            self.outlet.open()
        parts.clock.turn(loop, steps)
        if parts.workers.crews:
            parts.workers.turn(parts.clock.ticks)
        surveyed = parts.surveyor.consider(loop, frame)
        is_early = loop.steps <= _FLUSHED_FIRST_STEPS and loop.calls_backward
        if surveyed or is_early or time.monotonic() >= self._next_flush:
            self.flush(frame)

    def _stop_at_limit(self, frame: FrameType) -> None:
        self.finish(frame, None, at_limit=True)
        if self.options.at_step_limit:
            self.options.at_step_limit()

    def loop_turned(self, turn: Turn, frame: FrameType) -> None:
        parts = self._parts
        loop = parts.clock.loop_at(turn.site, turn.kind)
        if loop is None or (turn.kind == "plain" and loop.kind != "plain"):
            return
        parts.audit.ledger.notes.era += turn.kind == "operations"
        loop.count_run(turn.steps, turn.is_first)
        if turn.kind == "forward":
            parts.audit.forward_step_ended(loop)
        if loop.unnamed is not None:
            loop.unnamed.add(parts.audit.detail.last_result, turn.is_first)
        if turn.kind != "plain":
            loop.samples_actions |= parts.audit.detail.drew_actions()
            loop.in_eval_mode = parts.audit.detail.last_call_in_eval_mode
        self._turn(loop, frame, turn.steps)
        if self._limit and self._limit.stops_turn(loop, turn):
            self._stop_at_limit(frame)

    def cannot_see(self, what: str) -> None:
        self.outlet.emit(Blind(what, what))

    def audit_ended(self, cut_short: bool) -> None:
        self._parts.surveyor.publish()
        if cut_short:
            self._vigil.lost_count()

    def backward_begins(self, frame: FrameType, outputs: Any, options: tuple[Any, ...], fills: bool) -> Call | None:
        is_nested = torch_api.in_backward() or bounded_calls.is_inside()  # as reentrant checkpointing's calls are
        if is_nested or torch_api.in_compiler():
            return None
        tracer = self._parts.audit.tracer
        if tracer.running_here:
            tracer.note_nodes()
        site, loop = self._backwards.loop_for(frame, fills)
        if loop is not None:
            if self._limit and self._limit.stops_backward(loop):
                self._stop_at_limit(frame)
            self._turn(loop, frame)
        return None if self.stopped else self._backwards.begin(frame, site, loop, outputs, options, fills)

    def backward_ended(self, frame: FrameType, call: Call, result: Any) -> None:
        self._coroner.program_goes_on()
        self._backwards.end(frame, call, result)

    def backward_failed(
        self, frame: FrameType, call: Call | None, outputs: Any, options: tuple[Any, ...], error: Exception
    ) -> None:
        """With no `call`, the step had coasted."""
        call = call or Call.of(self._parts.clock.recent_backwards(1)[0], None, outputs, options)
        self._coroner.examine_backward(frame, call, error)

    def error_ends_thread(self, frame: FrameType, error: BaseException | None) -> None:
        if isinstance(error, Exception) and (failure := self._examine(frame, error)):
            self._fatal = self._fatal or End("", "exception", type(error).__name__, failure)

    def program_exits(self, frame: FrameType, error: BaseException | None) -> None:
        """With a failing status. The SystemExit may yet be caught, so the real status says if the error was fatal."""
        if isinstance(error, Exception):
            self._examine(frame, error)

    def _forward_on_new_thread(self, frame: FrameType) -> Any:
        self.attempt(self._parts.audit.follow_to_this_thread, frame)
        trace = sys.gettrace()
        return trace(frame, "call", None) if trace else None

    def _tick(self, frame: FrameType) -> None:
        is_idle = self._parts.coasting.is_allowed and self._sweeper.due is None and time.monotonic() < self._next_flush
        try:
            if is_idle and self._vigil.is_training():
                return
        except Exception as error:
            self.caught(error)
        if self._guard.lock.acquire(blocking=False):
            try:
                self.attempt(self._vigil.tick, frame)
            finally:
                self._guard.lock.release()


def _frames_around(frame: FrameType, error: BaseException | None) -> list[FrameType]:
    return list(dict.fromkeys([*running_frames(frame), *frames_of(error)]))


for _callback in (Watcher.attempt, Watcher._tick):
    torch_api.never_compile(_callback)
