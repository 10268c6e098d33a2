"""The three hooks that run at every step. Where nothing is due, they only recognise the call and count it.

Between two steps the processor's caches lose all of our code, so each call or lookup here costs ten times its usual.
Hence the hooks share no helper.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

from torch.compiler import is_compiling, is_dynamo_compiling

from gradhound._watcher.graph.tagging import Backward
from gradhound._watcher.probe import BackwardCall, Probe, Run
from gradhound._watcher.program.loops import LoopState
from gradhound._watcher.program.optimizers import OptimizerState
from gradhound._watcher.runtime import torch_api
from gradhound._watcher.runtime.sites import Site, frames_from
from gradhound._watcher.session.guard import hide_own_frame

_MOST_STACKS = 12

_frame_at = sys._getframe
_sequence_number = torch_api.sequence_number


Calls = tuple[tuple[int, int, CodeType], ...]
"""The depth, instruction and function of each of the user's frames."""
KnownStack = tuple[Any, Calls, Site]
"""A loop's or an optimizer's state, and the calls that keep leading to its step. A named tuple is slower to unpack."""
Function = Callable[..., Any]


class StepEvents(Protocol):
    caught: Callable[[BaseException], None]
    attempt: Function

    def backward_begins(self, frame: FrameType, outputs: Any, options: Any, fills: bool) -> Any: ...
    def backward_ended(self, frame: FrameType, call: Any, result: Any) -> None: ...
    def backward_failed(self, frame: FrameType, call: Any, outputs: Any, options: Any, error: Exception) -> None: ...


class FastPath:
    def __init__(self, run: Run, accepts_size: Callable[[LoopState, int], bool]) -> None:
        self.is_allowed = False
        self.reader: Probe | None = None  # of values, which sees these steps too
        self._user, self._loops, self._optimizers = run.user, run.loops, run.optimizers
        self._accepts = accepts_size
        self._backwards: list[KnownStack] = []
        self._steps: list[KnownStack] = []

    def learn(self, owner: LoopState | OptimizerState, frame: FrameType, site: Site) -> None:
        frames = enumerate(frames_from(frame), 1)
        calls = tuple(
            (depth, each.f_lasti, each.f_code)
            for depth, each in frames
            if self._user.is_blamed(each.f_code.co_filename)
        )
        known = self._backwards if isinstance(owner, LoopState) else self._steps
        if calls:
            # One line may be reached at several depths, as a closure is by L-BFGS.
            others = [each for each in known if each[0] is not owner or each[1] != calls]
            known[:] = [(owner, calls, site), *others[: _MOST_STACKS - 1]]

    def inherit(self, new: OptimizerState) -> None:
        """Each client or trial may build its own optimizer. Once no probe asks for theirs, nor will any for this."""
        for state, calls, site in self._steps[:1]:
            if new.built and state.built == new.built and state.is_fast_until == sys.maxsize:
                new.is_fast_until = sys.maxsize
                self._steps[: state.life() is None] = [(new, calls, site)]
                del self._steps[_MOST_STACKS:]

    def around_backward(self, original: Function, events: StepEvents) -> Function:
        def run_backward(outputs: Any, *options: Any, **keywords: Any) -> Any:
            read: BackwardCall | None
            fills, is_fast = keywords.get("accumulate_grad", True), False
            try:
                for loop, calls, site in self._backwards if self.is_allowed else ():
                    for depth, instruction, code in calls:
                        try:
                            if (frame := _frame_at(depth)).f_lasti != instruction or frame.f_code is not code:
                                break
                        except ValueError:  # the stack is not so deep
                            break
                    else:
                        step, number = loop.steps + 1, _sequence_number()
                        nodes = number - loop.clock
                        is_usual = nodes == loop.usual_nodes
                        is_fast = step < loop.is_fast_until and (is_usual or self._accepts(loop, nodes))
                        if is_fast:
                            loop.steps, loop.clock, loops = step, number, self._loops
                            loops.backwards = count = loops.backwards + 1
                            is_plain = fills and options[1] is options[2] is False
                            if not (is_plain and is_usual and loops.repeating is loop):
                                loops.repeating = loop if is_plain else None
                                entry = (count, site, step, options[1], options[2], fills, number, nodes)
                                loops.backward_log.append(entry)
                            break
            except Exception as error:
                events.caught(error)
            call = None if is_fast else events.attempt(events.backward_begins, _frame_at(1), outputs, options, fills)
            if is_fast and (reader := self.reader) is not None:
                read = BackwardCall(
                    Backward(count, site, step, options[1], options[2], fills, number), loop, outputs, ()
                )
                events.attempt(reader.before_backward, read, _frame_at(1))
            try:
                result = original(outputs, *options, **keywords)
            except BaseException as error:
                hide_own_frame(error)
                if (call or is_fast) and isinstance(error, Exception):
                    events.attempt(events.backward_failed, _frame_at(1), call, outputs, options, error)
                call = read = None
                raise
            if call is not None:
                events.attempt(events.backward_ended, _frame_at(1), call, result)
            elif is_fast and reader is not None and reader.has_hooks():
                events.attempt(reader.after_backward, read, _frame_at(1))
            return result

        return run_backward

    def around_optimizer_step(self, look: Function, events: StepEvents) -> tuple[Function, Function]:
        """`look` is given the steps that cannot take the fast path."""

        def before_step(optimizer: object, args: Any, kwargs: Any) -> None:
            if is_dynamo_compiling():  # cheaper than `is_compiling`, which can wait
                return
            try:
                for state, _, _ in self._steps if self.is_allowed else ():
                    if state.steps < state.is_fast_until and state.address == id(optimizer):
                        if self.reader is not None and not is_compiling():
                            events.attempt(self.reader.optimizer_step, state, _frame_at(1), False)
                        return
            except Exception as error:
                events.caught(error)
            if not is_compiling():
                events.attempt(look, _frame_at(1), optimizer, False)

        def after_step(optimizer: object, args: Any, kwargs: Any) -> None:
            if is_dynamo_compiling():
                return
            try:
                for state, calls, site in self._steps if self.is_allowed else ():
                    if state.steps < state.is_fast_until and state.address == id(optimizer):
                        for depth, instruction, code in calls:
                            try:
                                if (frame := _frame_at(depth)).f_lasti != instruction or frame.f_code is not code:
                                    break
                            except ValueError:
                                break
                        else:
                            if self.reader is not None and not is_compiling():
                                events.attempt(self.reader.optimizer_step, state, _frame_at(1), True)
                            state.steps += 1
                            self._optimizers.steps += 1
                            if (step := state.last_step).site is site:
                                step.clock, step.backwards = _sequence_number(), self._loops.backwards
                            else:
                                state.log_step(site, self._loops.backwards)
                            return
            except Exception as error:
                events.caught(error)
            if not is_compiling():
                events.attempt(look, _frame_at(1), optimizer, True)

        for hook in (before_step, after_step):
            torch_api.never_compile(hook)
        return before_step, after_step
