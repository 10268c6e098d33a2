"""An audit is a stretch of the run with the tracer on. This decides how long it lasts and how closely it looks."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from gradhound._diagnose import plan
from gradhound._watcher import bounded_calls, plain, torch_api
from gradhound._watcher.clock import LoopState
from gradhound._watcher.detail import Detail
from gradhound._watcher.graph import GraphReader, Tagged
from gradhound._watcher.ledger import Ledger
from gradhound._watcher.optimizers import Optimizers
from gradhound._watcher.scouts import dismiss_scout
from gradhound._watcher.sites import Site, UserCode, frames_from
from gradhound._watcher.stores import StoreWatch
from gradhound._watcher.tracer import Scope, Tracer, Turn
from gradhound._watcher.variables import variable

_NODE_WORK = 30
_CHECK_EVERY = 2000
_MOST_WATCHES = 16
_MOST_STEPS_ELSEWHERE = 8  # made by other threads while the traced one stands still


class Owner(Protocol):
    guard: Callable[..., Any]

    def loop_turned(self, turn: Turn, frame: FrameType) -> None: ...
    def audit_ended(self, cut_short: bool) -> None: ...
    def cannot_see(self, what: str) -> None: ...


class Audit:
    def __init__(self, owner: Owner, user: UserCode, reader: GraphReader, optimizers: Optimizers) -> None:
        self.ledger = Ledger()
        self.detail = Detail(user, reader, self.ledger.notes, optimizers)
        self.tracer = Tracer(user, reader.provenance, self)
        self.guard = owner.guard
        self.turned = owner.loop_turned
        self.number = 0
        self.endless = False  # --deep
        self.counts_steps = False  # --steps needs the turns of loops that never call backward
        self.walked_since = 0  # every backward after this sequence number has been walked
        self.watches: list[StoreWatch] = []
        self._owner = owner
        self._reader = reader
        self._wants_detail = False
        self._detail_until = self._count_until = 0
        self._steps_wanted = plan.AUDIT_STEPS
        self._watch_work = 0
        self._stretch = (0, 0)  # of one audit, between two backward calls
        self._forward_steps: Counter[int] = Counter()  # in that stretch, by loop
        self._standstill = (0, 0)  # the tracer's work, and steps elsewhere since it last changed
        self._total_work = 0
        self._started = time.monotonic()
        reader.on_new = self._tagged

    @property
    def is_open(self) -> bool:
        return self.tracer.thread is not None

    @property
    def is_abandoned(self) -> bool:
        """Its thread has ended."""
        return self.is_open and self.tracer.thread not in sys._current_frames()

    @property
    def is_detailed(self) -> bool:
        return self._wants_detail and self.tracer.running_here

    @property
    def is_affordable(self) -> bool:
        return self.fits(plan.PROMPTED_AUDIT)

    def fits(self, budget: plan.Budget) -> bool:
        return self.counts_steps or self._allows(budget, self._total_work + self.tracer.work * self.is_open)

    def _allows(self, budget: plan.Budget, work: int) -> bool:
        return budget.allows(work * plan.SECONDS_A_UNIT, time.monotonic() - self._started)

    def open(self, frame: FrameType, work: int = 0, steps: int = plan.AUDIT_STEPS) -> None:
        """With no `work` to spend on detail, it only watches holders and counts steps."""
        tracer = self.tracer
        dismiss_scout()
        if not tracer.can_start():
            self._owner.cannot_see("lines: a debugger or coverage tool is tracing the program")
            return
        if not tracer.running_here:
            self.close()
            self.number += 1
            tracer.start(frame)
        tracer.rejoin(frame)
        tracer.work_at_last_forward = tracer.work
        if work or self.endless:
            if not self._wants_detail:
                self.number += 1
            self._wants_detail, self._steps_wanted = True, steps
            self._detail_until = max(self._detail_until, tracer.work + work)

    def follow_to_this_thread(self, frame: FrameType) -> None:
        """For a forward pass with gradients on, unless the traced thread is inside a model itself, or is training.

        An evaluation is followed even then, since `no_grad` on the thread that started it does not reach it."""
        module: Any = variable(frame, "self")
        weights = torch_api.all_parameters(module) if plain.is_a(module, nn.Module) else ()
        builds_graph = torch.is_grad_enabled() and any(torch_api.requires_grad(weight) for weight in weights)
        keeps_training = self.tracer.backwards and plain.instance_dict(module).get("training")
        if builds_graph and not (self.is_open and (keeps_training or self.tracer.is_in_module)):
            self.open(frame.f_back or frame, plan.LATER_AUDIT_WORK)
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
        if watch.is_long:
            return self._allows(plan.STORE_WATCH, self._watch_work)
        is_within_budget = watch.work < plan.BRIEF_WATCH_WORK and self._allows(plan.BRIEF_STORE_WATCH, self._watch_work)
        return is_within_budget or self._wants_detail

    def close(self, cut_short: bool = False) -> None:
        if self.is_open:
            self._total_work += self.tracer.work
            self.tracer.stop()
            self._end_detail()
            self.watches, self._count_until = [], 0
            self._owner.audit_ended(cut_short)

    def _end_detail(self) -> None:
        self._wants_detail, self._detail_until = False, 0
        self.detail.forget_writes()

    def forward_step_ended(self, loop: LoopState) -> None:
        """A long loop with no backward has shown its detail. What is left of the budget goes on counting its steps."""
        stretch = (self.number, self.tracer.backwards)
        if stretch != self._stretch:
            self._stretch, self._forward_steps = stretch, Counter()
        self._forward_steps[loop.index] += 1
        if self._forward_steps[loop.index] == plan.FORWARD_AUDIT_STEPS and self._wants_detail and not self.endless:
            self._count_until = self._detail_until
            self._end_detail()

    def step_ended(self, loop: LoopState) -> None:
        """After each backward: has this audit seen enough?"""
        if not self.tracer.running_here:
            work, steps = self._standstill
            self._standstill = (self.tracer.work, steps + 1 if work == self.tracer.work else 0)
            if self._standstill[1] > _MOST_STEPS_ELSEWHERE and not self.endless:
                self.close()
            return
        loop.audit_steps = loop.audit_steps + 1 if loop.audit == self.number else 1
        loop.audit = self.number
        self.detail.cuts.step_ended()
        self.detail.writes.prune()
        wanted = self._steps_wanted if loop.kind == "backward" else plan.GRAD_ONLY_AUDIT_STEPS
        is_early_and_cheap = loop.steps < plan.GRAD_ONLY_AUDIT_STEPS and self.tracer.work < plan.CHEAP_AUDIT_WORK
        if self._wants_detail and loop.audit_steps >= wanted and not (is_early_and_cheap or self.endless):
            self._end_detail()
        self.check_budget(at_backward=True)

    def check_budget(self, at_backward: bool = False) -> None:
        tracer = self.tracer
        work = max(0, tracer.work - tracer.next_check + _CHECK_EVERY)
        tracer.next_check = tracer.work + _CHECK_EVERY
        self._watch_work += work if self.watches else 0
        for watch in self.watches:
            watch.work += work
        self.watches = list(filter(self._is_worth_watching, self.watches))
        if self.endless:
            return
        if self._wants_detail and tracer.work > self._detail_until:
            self._end_detail()
        is_idle = tracer.work - tracer.work_at_last_forward > plan.IDLE_WORK
        is_counting = not at_backward and (self.counts_steps or tracer.work < self._count_until)
        if is_idle or not (self._wants_detail or self.watches or is_counting):
            self.close(cut_short=not at_backward)

    def _tagged(self, tagged: list[Tagged]) -> None:
        if self.is_detailed:
            self.tracer.work += _NODE_WORK * len(tagged)
            self.ledger.open_accounts(tagged, self.walked_since, will_be_replayed=bounded_calls.is_inside())
            self.detail.writes.poll(self.tracer.site, self._reader.batch - 1)
            self.detail.writes.watch(tagged)

    @property
    def _reads_statements(self) -> bool:
        """Not until the first forward pass, since data preparation is no business of ours."""
        return self._wants_detail and self.tracer.has_seen_forward and _is_ordinary_code()

    @staticmethod
    def _frames(frame: FrameType) -> list[FrameType]:
        return list(frames_from(frame))[::-1]

    def left(self, site: Site, frame: FrameType) -> None:
        if self.watches and not torch_api.in_compiler():
            frames = self._frames(frame)
            self.tracer.work += sum(watch.check(site, frames) for watch in self.watches)
        if self._wants_detail and _is_ordinary_code():
            self.detail.note_grad_mode(site, frame)
            self.detail.left(site)

    def line(self, scope: Scope, frame: FrameType, jumped_back: bool) -> None:
        if self._reads_statements:
            self.detail.line(scope, frame, jumped_back)
            self.tracer.work += self.detail.take_work()

    def returning(self, scope: Scope, frame: FrameType, value: object) -> None:
        if self._reads_statements:
            self.detail.returning(scope, frame, value)

    def raised(self, site: Site) -> None:
        if self.is_detailed:
            self.tracer.work += self.ledger.note_exception(site)

    def module_called(self, module: object, site: Site, frame: FrameType, outermost: bool) -> None:
        if self._reads_statements:
            self.detail.catch_up(frame)
            self.detail.module_called(module, site, outermost)

    def module_returned(self, value: object, site: Site) -> None:
        if self._reads_statements:
            self.detail.module_returned(value, site)


def _is_ordinary_code() -> bool:
    return not (torch_api.in_backward() or torch_api.in_compiler())
