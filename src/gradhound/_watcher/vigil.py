"""Watches from the heartbeat while no backward comes: evaluation, generation, or a long first forward pass."""

from __future__ import annotations

import time
from types import FrameType

from gradhound._diagnose import plan
from gradhound._diagnose.thresholds import MATERIAL_BYTES
from gradhound._watcher import torch_api
from gradhound._watcher.parts import Parts
from gradhound._watcher.sites import frames_from, is_ours

_FIRST_WAIT_SECONDS = 0.3


class Vigil:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._backwards = 0
        self._quiet_since = time.monotonic()
        self._wait = _FIRST_WAIT_SECONDS
        self._clock = 0
        self._level = 0
        self._next_look = 0.0

    def lost_count(self) -> None:
        """An audit has ended between two backward calls, so a forward loop may be running on unseen."""
        loops = [loop for loop in self._parts.clock.loops.values() if loop.ticks]
        last_backward = max((loop.ticks[-1] for loop in loops if loop.calls_backward), default=0)
        for loop in loops:
            if loop.ticks[-1] > last_backward:
                loop.counted, loop.steps_unseen, loop.written_steps = False, True, None
                loop.plan = loop.plan.restarted(loop.steps + 1)

    def is_training(self) -> bool:
        """A backward has come since the last time that this was asked."""
        backwards = self._parts.clock.backwards
        if backwards == self._backwards:
            return False
        self._backwards, self._quiet_since, self._clock = backwards, time.monotonic(), torch_api.sequence_number()
        return True

    def tick(self, frame: FrameType) -> None:
        """This lands between any two bytecodes, perhaps inside a lock or a print: it only starts the tracer."""
        now, audit = time.monotonic(), self._parts.audit
        if audit.is_abandoned:
            audit.close()
        if (
            self.is_training()
            or audit.is_open
            or now < self._next_look
            or now - self._quiet_since < _FIRST_WAIT_SECONDS
        ):
            return
        if torch_api.in_backward() or torch_api.in_compiler() or any(map(_is_no_place_to_start, frames_from(frame))):
            return
        clock, level = torch_api.sequence_number(), sum(self._parts.clock.allocated().values())
        has_changed = clock != self._clock or level - self._level > MATERIAL_BYTES
        if (has_changed or audit.counts_steps) and audit.is_affordable:
            self._clock, self._level = clock, level
            self._wait *= 2
            self._next_look = now + min(self._wait, 60)
            audit.open(frame, plan.LATER_AUDIT_WORK, steps=1)
        else:
            self._next_look = now + max(_FIRST_WAIT_SECONDS, (time.monotonic() - now) / plan.SAMPLING.share)


def _is_no_place_to_start(frame: FrameType) -> bool:
    return is_ours(frame) or frame.f_code.co_name == "_find_and_load_unlocked"
