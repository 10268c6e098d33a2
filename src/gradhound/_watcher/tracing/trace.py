"""A trace is a stretch of the run in which lines are followed. This decides its length and its detail."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from gradhound._capture.settings import Budget
from gradhound._watcher.graph.tagging import Backward, GraphReader, Tagged
from gradhound._watcher.program.loops import LoopState
from gradhound._watcher.program.optimizers import Optimizers
from gradhound._watcher.program.stores import StoreWatch
from gradhound._watcher.runtime import bounded_calls, passive, schedule, torch_api
from gradhound._watcher.runtime.frames import variable
from gradhound._watcher.runtime.sites import CodeMap, Site, frames_from
from gradhound._watcher.tracing.lines import Lines
from gradhound._watcher.tracing.monitoring import Monitoring, free_tool
from gradhound._watcher.tracing.node_log import CallNotes, NodeLog
from gradhound._watcher.tracing.settrace import SetTrace
from gradhound._watcher.tracing.source import LineSource
from gradhound._watcher.tracing.statement_log import StatementLog
from gradhound._watcher.tracing.turns import Scope, Turn

_NODE_WORK = 30
_CHECK_EVERY = 2000
_MOST_WATCHES = 16
_MOST_STEPS_ELSEWHERE = 8  # made by other threads while the traced one stands still


class Owner(Protocol):
    guard: Callable[..., Any]

    def loop_turned(self, turn: Turn, frame: FrameType) -> None: ...
    def look(self, frame: FrameType) -> None: ...
    def trace_ended(self, cut_short: bool) -> None: ...
    def cannot_see(self, what: str) -> None: ...


class Trace:
    def __init__(self, owner: Owner, user: CodeMap, reader: GraphReader, optimizers: Optimizers) -> None:
        self.calls = CallNotes()
        self.nodes = NodeLog(self.calls)
        self.statements = StatementLog(user, reader, self.calls, optimizers)
        self.lines = Lines(user, reader.provenance, self)
        parts, tool = (user, self.lines, owner.guard), free_tool()
        self.source: LineSource = SetTrace(*parts) if tool is None else Monitoring(tool, *parts)
        self.turned = owner.loop_turned
        self._number = 0
        self._loop_steps: dict[LoopState, tuple[int, int]] = {}  # the last trace that saw it, and how many steps
        self.is_forbidden = False
        self.endless = False  # --deep
        self.counts_steps = False  # --steps needs the turns of loops that never call backward
        self.walked_since = 0  # every backward after this sequence number has been walked
        self.watches: list[StoreWatch] = []
        self._owner = owner
        self._reader = reader
        self._wants_detail = self._models_use_threads = False
        self._outermost_call: tuple[int, Site] | None = None
        self._detail_until = self._count_until = 0
        self._steps_wanted = schedule.TRACED_STEPS
        self._watch_work = 0
        self._stretch = (0, 0)  # of one trace, between two backward calls
        self._forward_steps: Counter[int] = Counter()  # in that stretch, by loop
        self._standstill = (0, 0)  # the work done, and steps elsewhere since it last changed
        self._total_work = self._first_work = 0  # the latter in traces that began before any backward
        self._is_first = True
        self._clock = schedule.RunClock()
        reader.on_new = self._tagged

    @property
    def is_open(self) -> bool:
        return self.lines.thread is not None

    @property
    def is_abandoned(self) -> bool:
        """Its thread has ended."""
        return self.is_open and self.lines.thread not in sys._current_frames()

    @property
    def is_detailed(self) -> bool:
        return self._wants_detail and self.lines.running_here

    @property
    def is_affordable(self) -> bool:
        return self.fits(schedule.PROMPTED_TRACE)

    @property
    def can_afford_repeat(self) -> bool:
        """A large model's first steps do not count against this."""
        later = self._total_work - self._first_work + self.lines.work * (self.is_open and not self._is_first)
        return self.counts_steps or self._allows(schedule.REPEATED_TRACE, later)

    def fits(self, budget: Budget) -> bool:
        return self.counts_steps or self._allows(budget, self._total_work + self.lines.work * self.is_open)

    def _allows(self, budget: Budget, work: int) -> bool:
        return self._clock.allows(budget, work * schedule.SECONDS_A_UNIT)

    def open(self, frame: FrameType, work: int = 0, steps: int = schedule.TRACED_STEPS) -> None:
        """With no `work` to spend on detail, it only watches holders and counts steps."""
        lines = self.lines
        if self.is_forbidden:
            return
        if not self.source.is_available():
            self._owner.cannot_see("lines: a debugger or coverage tool is tracing the program")
            return
        if not lines.running_here:
            self.close()
            self._number += 1
            self._is_first = not (lines.backwards or self._first_work > schedule.FIRST_TRACE_WORK)
            lines.begin()
            self.source.start(frame)
        self.source.rejoin(frame)
        lines.work_at_last_forward = lines.work
        if work or self.endless:
            if not self._wants_detail:
                self._number += 1
            self._wants_detail, self._steps_wanted = True, steps
            self._detail_until = max(self._detail_until, lines.work + work)

    def follow_to_this_thread(self, frame: FrameType) -> None:
        """For a forward pass with gradients on, unless the traced thread is inside a model itself, or is training.

        An evaluation is followed even then, since `no_grad` on the thread that started it does not reach it."""
        module: Any = variable(frame, "self")
        weights = torch_api.all_parameters(module) if passive.is_a(module, nn.Module) else ()
        if self.is_open and self.lines.module_depth:
            self._models_use_threads, self._reader.threaded_call = True, self._outermost_call
        builds_graph = torch.is_grad_enabled() and any(torch_api.requires_grad(weight) for weight in weights)
        keeps_training = self.lines.backwards and passive.instance_dict(module).get("training")
        if builds_graph and not (self.is_open and (keeps_training or self.lines.module_depth)):
            self.open(frame.f_back or frame, schedule.LATER_TRACE_WORK)
            self.walked_since = torch_api.sequence_number()

    def watch_stores(self, watch: StoreWatch, frame: FrameType) -> None:
        watch.work = 0
        if watch not in self.watches and len(self.watches) < _MOST_WATCHES and self._is_worth_watching(watch):
            self.open(frame)
            watch.forget_state()
            watch.check((), self._frames(frame))
            self.watches.append(watch)

    def _is_worth_watching(self, watch: StoreWatch) -> bool:
        """Brief looks have a smaller budget, so that harmless holders leave enough for a leak that comes later."""
        if watch.satisfied or self.endless:
            return not watch.satisfied
        if watch.is_overdue:
            return self._wants_detail
        if watch.is_long:
            return self._allows(schedule.STORE_WATCH, self._watch_work)
        is_within_budget = watch.work < schedule.BRIEF_WATCH_WORK and self._allows(
            schedule.BRIEF_STORE_WATCH, self._watch_work
        )
        return is_within_budget or self._wants_detail

    def close(self, cut_short: bool = False) -> None:
        if self.is_open:
            self._total_work += self.lines.work
            self._first_work += self.lines.work * self._is_first
            self.source.stop()
            self._end_detail()
            self.watches, self._count_until = [], 0
            self._reader.threaded_call = self._outermost_call = None
            self._owner.trace_ended(cut_short)

    def _end_detail(self) -> None:
        self._wants_detail, self._detail_until = False, 0
        self.statements.forget_writes()

    def keep_watches(self, wanted: set[StoreWatch]) -> None:
        self.watches[:] = [each for each in self.watches if each in wanted]

    def saw_whole_step(self, loop: LoopState) -> bool:
        return self.is_detailed and self._loop_steps.get(loop, (0, 0))[0] == self._number

    def loop_turned(self, loop: LoopState, turn: Turn) -> None:
        """Of a loop with no backward."""
        self.calls.era += turn.kind == "operations"
        if turn.kind == "forward":
            self._forward_step_ended(loop)
        if loop.comprehension is not None:
            loop.comprehension.add(self.statements.last_result, turn.is_first)
        if turn.kind != "plain":
            loop.samples_actions |= self.statements.drew_actions()
            loop.in_eval_mode = self.statements.last_call_in_eval_mode

    def backward_ran(self, call: Backward, outputs: Sequence[Any], has_filled: bool) -> None:
        self.calls.era += 1
        if call.creates_graph:
            self.calls.backward_sites.add(call.site)
        elif not call.fills_gradients:
            self.statements.cuts.gradients_taken(call.site, list(filter(torch_api.is_tensor, outputs)))
        if has_filled:
            self.statements.last_zero_grad = ()

    def _forward_step_ended(self, loop: LoopState) -> None:
        """A long loop with no backward has shown its detail. For a while longer its steps are counted."""
        stretch = (self._number, self.lines.backwards)
        if stretch != self._stretch:
            self._stretch, self._forward_steps = stretch, Counter()
        self._forward_steps[loop.index] += 1
        if self._forward_steps[loop.index] == schedule.FORWARD_TRACED_STEPS and self._wants_detail and not self.endless:
            self._count_until = min(self._detail_until, self.lines.work + schedule.COUNTING_WORK)
            self._end_detail()

    def step_ended(self, loop: LoopState) -> None:
        """After each backward: has this trace seen enough?"""
        if not self.is_open:
            return
        loop.traced_steps += self.is_detailed
        if not self.lines.running_here:
            work, steps = self._standstill
            self._standstill = (self.lines.work, steps + 1 if work == self.lines.work else 0)
            if self._standstill[1] > _MOST_STEPS_ELSEWHERE and not self.endless:
                self.close()
            return
        number, steps = self._loop_steps.get(loop, (0, 0))
        self._loop_steps[loop] = self._number, (steps := steps + 1 if number == self._number else 1)
        self.statements.cuts.step_ended()
        self.statements.writes.prune()
        wanted = self._steps_wanted if loop.kind == "backward" else schedule.GRAD_ONLY_TRACED_STEPS
        is_early_and_cheap = (
            loop.steps < schedule.GRAD_ONLY_TRACED_STEPS and self.lines.work < schedule.CHEAP_TRACE_WORK
        )
        if self._wants_detail and steps >= wanted and not (is_early_and_cheap or self.endless):
            self._end_detail()
        self.check_budget(at_backward=True)

    def check_budget(self, at_backward: bool = False) -> None:
        lines = self.lines
        work = max(0, lines.work - lines.next_check + _CHECK_EVERY)
        lines.next_check = lines.work + _CHECK_EVERY
        self._watch_work += work if self.watches else 0
        for watch in self.watches:
            watch.work += work
        self.watches = list(filter(self._is_worth_watching, self.watches))
        if self.endless:
            return
        if self._wants_detail and lines.work > self._detail_until:
            self._end_detail()
        is_idle = lines.work - lines.work_at_last_forward > schedule.IDLE_WORK
        is_counting = not at_backward and (self.counts_steps or lines.work < self._count_until)
        if is_idle or not (self._wants_detail or self.watches or is_counting):
            self.close(cut_short=not at_backward)

    def _tagged(self, tagged: list[Tagged]) -> None:
        if self.is_detailed:
            self.lines.work += _NODE_WORK * len(tagged)
            self.nodes.add(tagged, self.walked_since, will_be_replayed=bounded_calls.is_inside())
            self.statements.writes.poll(self.lines.site, self._reader.batch - 1)
            self.statements.writes.watch(tagged)

    @property
    def _reads_statements(self) -> bool:
        """Not until the first forward pass, since data preparation is no business of ours."""
        return self._wants_detail and self.lines.has_seen_forward and _is_ordinary_code()

    @staticmethod
    def _frames(frame: FrameType) -> list[FrameType]:
        return list(frames_from(frame))[::-1]

    def left(self, site: Site, frame: FrameType) -> None:
        if self.watches and not torch_api.in_compiler():
            frames = self._frames(frame)
            self.lines.work += sum(watch.check(site, frames) for watch in self.watches)
        if self._wants_detail and _is_ordinary_code():
            self.statements.note_grad_mode(site, frame)
            self.statements.left(site)
            if self.endless:
                self._owner.look(frame)

    def line(self, scope: Scope, frame: FrameType, jumped_back: bool) -> None:
        if self._reads_statements:
            self.statements.line(scope, frame, jumped_back)
            self.lines.work += self.statements.take_work()

    def returning(self, scope: Scope, frame: FrameType, value: object) -> None:
        if self._reads_statements:
            self.statements.returning(scope, frame, value)

    def raised(self, site: Site) -> None:
        if self.is_detailed:
            self.lines.work += self.nodes.note_exception(site)

    def module_called(self, module: object, site: Site, frame: FrameType, outermost: bool) -> None:
        if outermost:
            self._outermost_call = torch_api.sequence_number(), site
            self._reader.threaded_call = self._outermost_call if self._models_use_threads else None
        if outermost and self._wants_detail:
            self._owner.look(frame)
        if self._reads_statements:
            self.statements.catch_up(frame, self.source)
            self.statements.module_called(module, site, outermost)

    def module_returned(self, value: object, site: Site, frame: FrameType) -> None:
        if self._wants_detail and not self.lines.module_depth:
            self._owner.look(frame)
        if self._reads_statements:
            self.statements.module_returned(value, site)
        if not self.lines.module_depth:
            self._reader.threaded_call = None


def _is_ordinary_code() -> bool:
    return not (torch_api.in_backward() or torch_api.in_compiler())
