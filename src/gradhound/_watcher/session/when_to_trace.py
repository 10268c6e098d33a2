"""Decides when a trace is worth its cost: in the first steps, in evaluations, and whenever the program changes pace."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import FrameType

from torch import nn

from gradhound._diagnose.thresholds import MATERIAL_BYTES
from gradhound._watcher.probe import Run
from gradhound._watcher.program.loops import LoopState
from gradhound._watcher.runtime import schedule, torch_api
from gradhound._watcher.runtime.sites import frames_from, is_ours

_MOST_TRACED_LOOPS = 12
_FIRST_ROUTINE_TRACE = 256  # and then at steps that quadruple
_UNUSUAL_FACTOR, _TRACES_A_SIZE = 1.25, 2  # a step with a quarter more nodes is traced until two have been seen whole
_MOST_PREDICTED_TRACES = 8
_UNBUDGETED_FACTOR = 2  # times the nodes of any step that has been traced twice
_LEAD = 2  # steps, as loops count from 0 or from 1
_TRACES_AN_EVALUATION = 2
_MOST_EVALUATION_LINES = 32
_FIRST_WAIT_SECONDS = 0.3  # with no backward


@dataclass
class _LoopPlan:
    routine_step: int = _FIRST_ROUTINE_TRACE
    last_unusual_step: int = 1
    predicted_step: int = 0  # the next unusual one, as they tend to come at a fixed interval
    seen_sizes: Counter[int] = field(default_factory=Counter)
    largest_seen: list[int] = field(default_factory=lambda: [0] * _TRACES_A_SIZE)  # ascending


class WhenToTrace:
    def __init__(self, run: Run) -> None:
        self._run, self._trace = run, run.trace
        self._plans: dict[LoopState, _LoopPlan] = defaultdict(_LoopPlan)
        self._traced_loops = self._predicted_traces = 0
        self._evaluations: dict[object, int] = {}
        self._backwards = self._clock = self._level = 0
        self._quiet_since, self._wait, self._next_look = time.monotonic(), _FIRST_WAIT_SECONDS, 0.0

    def at_backward(self, loop: LoopState, frame: FrameType, clock: int) -> int:
        """Returns the loop's next step at which a trace is due."""
        plan, trace = self._plans[loop], self._trace
        if loop.steps > 1:
            self._note_size(loop, plan, clock - loop.clock)
        loop.clock = clock
        if loop.steps == 1:
            self._traced_loops += 1
            if self._traced_loops <= _MOST_TRACED_LOOPS:
                trace.open(frame, schedule.FIRST_TRACE_WORK if self._traced_loops == 1 else schedule.LATER_TRACE_WORK)
            return plan.routine_step
        is_predicted = 0 < plan.predicted_step <= loop.steps + _LEAD
        if is_predicted or loop.steps >= plan.routine_step:
            plan.routine_step = max(_FIRST_ROUTINE_TRACE, 4 * loop.steps)
            plan.predicted_step *= not is_predicted
            if is_predicted or trace.fits(schedule.ROUTINE_TRACE):
                trace.open(frame, schedule.LATER_TRACE_WORK, schedule.TRACED_STEPS + _LEAD)
        return min(plan.routine_step, plan.predicted_step - _LEAD) if plan.predicted_step else plan.routine_step

    def _note_size(self, loop: LoopState, plan: _LoopPlan, nodes: int) -> None:
        if self._trace.saw_whole_step(loop):
            plan.seen_sizes[_size_class(nodes)] += 1
            plan.largest_seen = sorted([*plan.largest_seen, nodes])[1:]
        if not self._is_unusual(loop, nodes):
            loop.usual_nodes = nodes
            return
        gap, plan.last_unusual_step = loop.steps - plan.last_unusual_step, loop.steps
        if gap == 1:  # twice in a row: every step has changed
            loop.usual_nodes = nodes
        if plan.predicted_step:  # from the first of them, which may have come after a long warm-up
            plan.predicted_step = min(plan.predicted_step, loop.steps + gap)
        elif not self._trace.is_detailed and self._predicted_traces < _MOST_PREDICTED_TRACES:
            self._predicted_traces += 1
            plan.predicted_step = loop.steps + gap

    def _is_unusual(self, loop: LoopState, nodes: int) -> bool:
        """Far more nodes were made than usual, as by an evaluation with gradients on."""
        if not loop.usual_nodes or nodes < _UNUSUAL_FACTOR * loop.usual_nodes + 2:
            return False
        clock, plan = loop.clock + nodes, self._plans[loop]
        last_backward = max(each.clock for each in self._run.loops if each.clock <= clock)
        if 2 * (clock - last_backward) < nodes - loop.usual_nodes:  # most came before another loop's step
            return False
        is_far_larger = nodes >= _UNBUDGETED_FACTOR * plan.largest_seen[0]
        return plan.seen_sizes[_size_class(nodes)] < _TRACES_A_SIZE and (is_far_larger or self._trace.can_afford_repeat)

    def accepts_size(self, loop: LoopState, nodes: int) -> bool:
        """On the fast path: takes a step's new size as the usual one, unless it calls for a trace."""
        if self._predicted_traces < _MOST_PREDICTED_TRACES and self._is_unusual(loop, nodes):
            return False
        loop.usual_nodes = nodes
        return True

    def expect_forward(self, frame: FrameType) -> None:
        """Tracing may have stopped during a long set-up. The first steps are worth starting it again for."""
        if not self._run.loops.backwards and self._trace.is_affordable:
            self._trace.open(frame, schedule.FIRST_TRACE_WORK)

    def accepts_mode(self, frame: FrameType, module: nn.Module) -> bool:
        """An agent switches twice a step. This counts the switch if `mode_changed` would do no more than that."""
        if vars(module).get("training"):
            return self._run.loops.backwards > 0
        site = self._run.user.site_of(frame)
        count = self._evaluations.get(site, 0) + 1
        if count.bit_count() != 1:
            self._evaluations[site] = count
        return count.bit_count() != 1

    def mode_changed(self, frame: FrameType, module: nn.Module) -> None:
        """After any `train()` or `eval()`. The first, second, fourth... evaluation from each line is traced."""
        if vars(module).get("training"):
            self.expect_forward(frame)
            return
        site = self._run.user.site_of(frame)
        if len(self._evaluations) < _MOST_EVALUATION_LINES or site in self._evaluations:
            count = self._evaluations[site] = self._evaluations.get(site, 0) + 1
            if count.bit_count() == 1 and (count <= _TRACES_AN_EVALUATION or self._trace.can_afford_repeat):
                self._trace.open(frame, schedule.LATER_TRACE_WORK, steps=2)

    def is_training(self) -> bool:
        """A backward has come since the last time that this was asked."""
        backwards = self._run.loops.backwards
        if backwards == self._backwards:
            return False
        self._backwards, self._quiet_since, self._clock = backwards, time.monotonic(), torch_api.sequence_number()
        return True

    def tick(self, frame: FrameType) -> None:
        """From the heartbeat, for evaluation, generation or a long first forward pass, when no backward comes.

        This lands between any two bytecodes, perhaps inside a lock or a print: it only starts the trace."""
        now, trace = time.monotonic(), self._trace
        if trace.is_abandoned:
            trace.close()
        if self.is_training() or trace.is_open or now < max(self._next_look, self._quiet_since + _FIRST_WAIT_SECONDS):
            return
        if torch_api.in_backward() or torch_api.in_compiler() or any(map(is_no_place_to_work, frames_from(frame))):
            return
        clock, level = torch_api.sequence_number(), sum(self._run.loops.allocated().values())
        has_changed = clock != self._clock or level - self._level > MATERIAL_BYTES
        if (has_changed or trace.counts_steps) and trace.is_affordable:
            self._clock, self._level = clock, level
            self._wait *= 2
            self._next_look = now + min(self._wait, 60)
            trace.open(frame, schedule.LATER_TRACE_WORK, steps=1)
        else:
            self._next_look = now + max(_FIRST_WAIT_SECONDS, (time.monotonic() - now) / schedule.SAMPLING.share)


def _size_class(nodes: int) -> int:
    return int(math.log(max(1, nodes), _UNUSUAL_FACTOR))


def is_no_place_to_work(frame: FrameType) -> bool:
    return is_ours(frame) or frame.f_code.co_name == "_find_and_load_unlocked"


torch_api.never_compile(WhenToTrace.accepts_size)
