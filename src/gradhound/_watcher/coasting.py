"""The whole cost of a step at which nothing is due: recognise the call, count it, and leave the rest for later.

Between two steps the processor's caches lose all of our code, so each call or lookup here costs ten times its usual.
"""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gradhound._diagnose import plan
from gradhound._watcher import torch_api
from gradhound._watcher.clock import LoopState
from gradhound._watcher.optimizers import OptimizerState
from gradhound._watcher.sites import Site, UserCode, frames_from

_MOST_RUTS = 8
_CALLER = 2  # frames between a method here and the caller of the hook

_frame_at = sys._getframe
_sequence_number = torch_api.sequence_number


class Rut(NamedTuple):
    """A stack of the user's calls that keeps leading to the same backward or optimizer step."""

    owner: Any  # a loop's state or an optimizer's
    calls: tuple[tuple[int, int, CodeType], ...]  # depth, instruction, function
    site: Site


class Coasting:
    def __init__(self, user: UserCode) -> None:
        self.is_allowed = False
        self.minds_unusual_steps = True  # while one may still lead to an audit
        self.log: list[tuple[Any, ...]] = []
        """(rut, sequence number), and for a backward its step, `retain_graph`, `create_graph` and `fills`."""
        self._user = user
        self._backwards: list[Rut] = []
        self._steps: list[Rut] = []

    def learn(self, owner: LoopState | OptimizerState, frame: FrameType, site: Site) -> None:
        frames = enumerate(frames_from(frame), _CALLER)
        calls = tuple(
            (depth, each.f_lasti, each.f_code) for depth, each in frames if self._user[each.f_code.co_filename]
        )
        ruts = self._backwards if isinstance(owner, LoopState) else self._steps
        if calls:
            others = [rut for rut in ruts if rut.owner is not owner or rut.site != site]
            ruts[:] = [*others[1 - _MOST_RUTS :], Rut(owner, calls, site)]

    def backward(self, options: tuple[Any, ...], fills: bool) -> bool:
        clock = _sequence_number()
        for rut in self._backwards:
            loop, calls, _ = rut
            if loop.steps + 1 < loop.coasts_until:
                for depth, instruction, code in calls:
                    try:
                        frame = _frame_at(depth)
                    except ValueError:
                        break
                    if frame.f_lasti != instruction or frame.f_code is not code:
                        break
                else:
                    if (nodes := clock - loop.clock) != loop.usual_nodes:
                        if self.minds_unusual_steps and plan.is_unusual_step(nodes, loop.usual_nodes):
                            return False
                        loop.usual_nodes = nodes
                    loop.steps += 1
                    loop.clock = clock
                    self.log.append((rut, clock, loop.steps, options[1], options[2], fills))
                    return True
        return False

    def optimizer_step(self, optimizer: object, done: bool) -> bool:
        for rut in self._steps:
            state, calls, _ = rut
            if state.steps < state.next_look and state.life() is optimizer:
                if not done:
                    return True
                for depth, instruction, code in calls:  # as above: a shared function would cost a call
                    try:
                        frame = _frame_at(depth)
                    except ValueError:
                        break
                    if frame.f_lasti != instruction or frame.f_code is not code:
                        break
                else:
                    state.steps += 1
                    self.log.append((rut, _sequence_number()))
                    return True
        return False


for _callback in (Coasting.backward, Coasting.optimizer_step):
    torch_api.never_compile(_callback)
