"""Records each device's peak: how high, when, and what it was made of.

A meter says how high memory has been since the last look. What it was made of comes from the fullest count of all
tensors in, or at either end of, the same phase. The difference is temporary.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from gradhound._capture.records import HOST, Blind, Peak, Phase, Record, Row
from gradhound._watcher.heap import sampling
from gradhound._watcher.heap.census import Carriers, Census
from gradhound._watcher.heap.search import Search, roots_of, running_frames
from gradhound._watcher.probe import BackwardCall, Ending, Probe, Run
from gradhound._watcher.probes.peak import meters
from gradhound._watcher.probes.peak.account import Account, Count
from gradhound._watcher.probes.peak.idle import IdleVariables, Sighting
from gradhound._watcher.probes.peak.meters import LEAST_SAMPLED_BYTES, AcceleratorCounters, HostMeter, Moment
from gradhound._watcher.program.breakdown import Breakdown
from gradhound._watcher.program.censuses import LoopCensus
from gradhound._watcher.program.optimizers import OptimizerState
from gradhound._watcher.program.phases import phase_on_stack
from gradhound._watcher.program.training import training_of
from gradhound._watcher.runtime import bounded_calls, schedule, torch_api
from gradhound._watcher.runtime.passive import collector_paused
from gradhound._watcher.runtime.sites import frames_from

# A phase is counted again when it is this much fuller: at its ends, inside it, and once the budget is spent.
_AT_ENDS, _INSIDE, _OVER_BUDGET = 1.03, 1.15, 1.4
_PYTHON_GROWTH = 0.25  # while loading, a smaller rise is not worth a count
_IDLE_CHECK_STEPS, _MOST_IDLE_CHECKS = 3, 24
_DEAR_SEARCH = 20_000  # objects, after which long containers are sampled more thinly
_CLOSE_LOOKS = 32
_IN_MODEL = ("forward", "evaluation")


class _Look(NamedTuple):
    frame: FrameType
    ended: Phase  # since the last look
    begun: Phase
    is_inside: bool = False  # a phase, and perhaps a statement
    step: int = 0
    is_last: bool = False

    @property
    def phases(self) -> tuple[Phase, ...]:
        return tuple(dict.fromkeys((self.ended, self.begun)))


class Peaks(Probe):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._accounts: dict[str, Account] = defaultdict(Account)
        self._allocators = run.loops.allocators
        self._ledger = self._allocators.ledger
        self._counters = AcceleratorCounters(self._allocators)
        self._host = HostMeter(self._allocators.host, self._sampled_moment, run.loops.clock)
        self._is_deep, self._allowance = self._ledger is not None, sampling.ALLOWANCES[0]
        self._idle, self._idle_checks = IdleVariables(run.user), 0
        self._close_looks = _CLOSE_LOOKS
        self._backwards = 0  # at the last look
        self._most_found = 0  # on the host, between two statements
        self._waits_for_hook = False
        self._phases_seen: set[Phase] = {"loading", "between-steps"}
        self._sampled: tuple[Phase, int] = ("loading", 0)  # the latest phase known, and the count of backwards then
        self._written: dict[str, Peak] = {}
        self._reading_seconds = self._counting_seconds = self._small_counting_seconds = 0.0
        self._allows = run.loops.clock.allows

    def counts_exactly(self) -> None:
        self._is_deep = True
        self._host.start_log()

    def close(self) -> None:
        self._host.close()

    def sample(self) -> float:
        return self._host.sample() if self._is_sampling else meters.IDLE_SECONDS

    def is_busy(self) -> bool:
        return self._waits_for_hook

    def wants_look(self) -> bool:
        return self._host.has_news

    def before_backward(self, call: BackwardCall, frame: FrameType) -> None:
        self._backwards += 1
        self._look(_Look(frame, "forward", "backward", step=call.facts.step))
        if call.facts.step <= _IDLE_CHECK_STEPS and self._idle_checks < _MOST_IDLE_CHECKS and self._is_large:
            self._idle_checks += 1
            with collector_paused():
                self._idle.find(frame, self.run.loops.backwards)

    def after_backward(self, call: BackwardCall, frame: FrameType) -> None:
        self._look(_Look(frame, "backward", "between-steps"))

    def optimizer_step(self, optimizer: OptimizerState, frame: FrameType, done: bool) -> None:
        self._look(_Look(frame, "optimizer", "between-steps") if done else _Look(frame, self.run.phase, "optimizer"))

    def mode_changed(self, module: nn.Module, frame: FrameType) -> None:
        if self.run.phase != "loading":  # where pretrained models are put in eval mode
            self._look(_Look(frame, self.run.phase, "between-steps" if vars(module).get("training") else "evaluation"))

    def look(self, frame: FrameType) -> None:
        if torch_api.in_backward() or torch_api.in_compiler():
            return
        before, phase = self.run.phase, phase_on_stack(frames_from(frame))
        if phase in _IN_MODEL and not bounded_calls.is_inside():
            # A teacher, or a frozen encoder, runs without gradients in the middle of a training step.
            phase = "forward" if torch.is_grad_enabled() or before == "forward" else "evaluation"
        elif phase == "optimizer" and before in _IN_MODEL:  # in its closure
            phase = None
        elif phase is None and self.run.loops.backwards != self._backwards:
            phase = "between-steps"
        is_entering = (
            frame.f_code is torch_api.MODULE_CALL and not self.run.trace.lines.module_depth and phase != before
        )
        self._look(_Look(frame, before if is_entering else phase or before, phase or before, not is_entering))

    def census_taken(self, taken: LoopCensus) -> bool:
        """It is paid for, and the only count that the host gets where it holds little, or is not the main device."""
        if self._host.is_logged or self._ledger:
            return False
        overall, total, account = taken.census.overall, taken.reading.allocated[HOST], self._accounts[HOST]
        found = round(overall.own.get(HOST, 0) + overall.saved.get(HOST, 0))
        self._host.calibrate(total, found, has_seen_all=True)
        phases: tuple[Phase, Phase] = ("forward", "backward") if taken.loop.calls_backward else (self.run.phase,) * 2
        look = _Look(taken.frame, *phases)
        factor = _AT_ENDS if self._allows(schedule.SMALL_PEAK_COUNT, self._small_counting_seconds) else _OVER_BUDGET
        if (found < LEAST_SAMPLED_BYTES or not self._is_sampling) and account.is_fuller(found, phases, factor):
            began = time.thread_time()
            with self.run.censuses.outside_budget():
                account.keep(count := self._count(taken.census, look, HOST, found, []), phases)
            account.note(Moment(count.level, look.ended, taken.loop.site, taken.loop.steps))
            self._small_counting_seconds += time.thread_time() - began
        return False

    def records(self, frame: FrameType) -> Iterator[Record]:
        for device, account in list(self._accounts.items()):
            is_exact = self._host.is_exact if device == HOST else device not in self._counters.inexact
            if account.peak.size and (
                peak := account.record(device, is_exact and not self._ledger, self._idle.has_lasted)
            ) != self._written.get(device):
                self._written[device] = peak
                yield peak

    def conclude(self, ending: Ending | None) -> None:
        if ending is not None and not ending.ran_out_of_memory and ending.frames:
            self._look(_Look(ending.frames[-1], self.run.phase, self.run.phase, is_last=True))
        if ending is not None and (limit := self._allocators.limit) and limit.blind_spot:
            self.run.emit(Blind("limit", limit.blind_spot))

    @property
    def _is_sampling(self) -> bool:
        return not (self._host.is_logged or self._allocators.has_accelerator)

    @property
    def _is_large(self) -> bool:
        return any(each.peak.size >= LEAST_SAMPLED_BYTES for each in self._accounts.values())

    @property
    def _is_leaking(self) -> bool:
        return any(loop.calls_backward and loop.census.plan.is_established for loop in self.run.loops)

    def _has_host_meter(self, device: str) -> bool:
        return device == HOST and self._ledger is None

    def _step(self, phase: Phase) -> int:
        last = self.run.loops.recent_backwards(1)
        return (last[0].step if last else 0) + (phase == "forward")

    def _sampled_moment(self, size: int, phase: Phase | None, frame: FrameType) -> Moment:
        """On the heartbeat's thread."""
        backwards, (last, backwards_then) = self.run.loops.backwards, self._sampled
        if phase in _IN_MODEL and backwards == self._backwards and self.run.phase in _IN_MODEL:
            phase = self.run.phase  # which knew whether gradients were on
        elif phase is None:
            phase = last if last in ("loading", *_IN_MODEL) and backwards == backwards_then else "between-steps"
        self._sampled = phase, backwards
        return Moment(size, phase, self.run.user.site_of(frame), self._step(phase))

    def _look(self, look: _Look) -> None:
        has_missed_steps, self._backwards = self.run.loops.backwards != self._backwards, self.run.loops.backwards
        self.run.phase, self._sampled = look.begun, (look.begun, self._backwards)
        if look.begun not in self._phases_seen:
            self._phases_seen.add(look.begun)
            self._host.expect_news()
            self._close_looks = _CLOSE_LOOKS
        # Only a count between statements can tell a leak of other memory from tensors that are temporary.
        self._waits_for_hook = look.is_inside and has_missed_steps and self._is_sampling and self._is_leaking
        if self._waits_for_hook:
            return
        if not (self._is_deep or self._host.has_news or look.is_last or self._can_afford_reading()):
            return
        began = time.thread_time()
        readings = (self._ledger or self._counters).read()
        if (self._host.is_logged or not readings) and (host := self._host.read()):
            readings[HOST] = host
        self._reading_seconds += time.thread_time() - began
        moment = Moment(0, "unknown" if has_missed_steps else look.ended, (), look.step or self._step(look.ended))
        for device, (_, high) in readings.items():
            self._note(device, moment._replace(size=high), look.frame)
        levels = {
            device: level for device, (level, _) in readings.items() if self._is_worth_counting(device, level, look)
        }
        counted = self._count_all(look, levels) if levels and not torch_api.in_backward() else {}
        for sampled in self._host.take_highs():
            if HOST in counted or self._is_large:  # before any count, a rise may as well be Python's
                self._accounts[HOST].note(sampled)
        for device, level in counted.items():
            self._note(device, moment._replace(size=level, phase=look.ended), look.frame)

    def _can_afford_reading(self) -> bool:
        """A small program is read closely only where a phase is new, since it may be large in that one."""
        self._close_looks -= 1
        is_close = self._close_looks >= 0 or not self._is_sampling or self._is_large
        return self._allows(schedule.PEAK_READING if is_close else schedule.SMALL_PEAK_READING, self._reading_seconds)

    def _note(self, device: str, moment: Moment, frame: FrameType) -> None:
        if self._accounts[device].is_new_high(moment):
            lines = self.run.trace.lines  # which is still at the line that has just run
            site = lines.site if lines.running_here and lines.site else self.run.user.site_of(frame)
            site = (self._ledger and self._ledger.site_of_high(device)) or site
            self._accounts[device].note(moment._replace(site=site))

    def _is_worth_counting(self, device: str, level: int, look: _Look) -> bool:
        account, is_loading = self._accounts[device], look.phases == ("loading",)
        if look.is_last and not account.peak.size:
            return device == HOST or level > 0
        least = max(LEAST_SAMPLED_BYTES, is_loading * _PYTHON_GROWTH * self._host.besides_tensors)
        is_sampled = self._has_host_meter(device) and not self._host.is_logged
        if is_sampled and level < least:
            return False
        spent = self._counting_seconds
        if not self._allows(schedule.DEEP_PEAK_COUNT if self._is_deep else schedule.RARE_PEAK_COUNT, spent):
            return False
        if is_sampled and not look.is_inside and self._is_leaking and level > _OVER_BUDGET * self._most_found:
            return True
        is_sparing = is_loading or not (self._is_deep or self._allows(schedule.PEAK_COUNT, spent))
        return account.is_fuller(
            level, look.phases, _OVER_BUDGET if is_sparing else _INSIDE if look.is_inside else _AT_ENDS
        )

    def _count_all(self, look: _Look, levels: dict[str, int]) -> dict[str, int]:
        began, run, counted = time.thread_time(), self.run, {}
        with collector_paused(), run.graph.aside() as reader:
            # Before the search, whose references would count as holders.
            idle = (
                self._idle.find(look.frame, run.loops.backwards) if max(levels.values()) >= LEAST_SAMPLED_BYTES else []
            )
            search = Search(run.user, allowance=self._allowance)
            search.extend(roots_of(running_frames(look.frame), run.user))
            census = Census(search, reader, Carriers(), run.censuses.too_deep | run.censuses.saving_nothing, {})
            for device, level in levels.items():
                self._accounts[device].keep(count := self._count(census, look, device, level, idle), look.phases)
                counted[device] = count.level
            if len(search.entries) > _DEAR_SEARCH:
                self._allowance = sampling.ALLOWANCES[-1]
            del search, census
        self._counting_seconds += time.thread_time() - began
        return counted

    def _count(self, census: Census, look: _Look, device: str, level: int, idle: list[Sighting]) -> Count:
        run = self.run
        mapped, left_out = meters.foreign_storages(census, device) if self._has_host_meter(device) else (0, frozenset())
        breakdown = Breakdown(census, device, run.user, run.optimizers, left_out)
        rows = breakdown.rows(self._accounts[device].known_lines)
        found = sum(row.size for row in rows)
        if self._has_host_meter(device):
            self._most_found = max(self._most_found, found * (not look.is_inside))
            total = self._host.total_at(level)
            if census.overall.estimated and (look.is_inside or self._host.is_logged):
                level = found = min(level, found)  # a sample of tensors of unequal sizes may come to far too much
                total = self._host.total_at(level)
            else:
                self._host.calibrate(total, found, not look.is_inside or look.begun == "loading")
            level, rest = self._host.level_after_count(total, found, mapped), breakdown.array_rows()
            rest.append(Row("unexplained", total + mapped - level - sum(e.size for e in rest)))
        else:
            rest = [Row("reserve", self._allocators.reserved().get(device, 0) - level)]
            rows.append(Row("temporary" if look.is_inside or self._ledger else "unexplained", max(0, level - found)))
        idle = [each for each in idle if each.device == device]
        if look.phases == ("forward",):
            idle += self._idle.stale_gradients(look.frame, device, sum(e.size for e in rows if e.part == "gradients"))
        loader = run.loaders.in_use(look.begun, run.loops.backwards)
        training = training_of(breakdown, device, running_frames(look.frame), look.begun, run.optimizers, loader)
        return Count(level, rows, rest, breakdown.forward_levels(rows), idle, training)
