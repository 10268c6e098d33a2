"""The JSON report. Keys may be added; none may change its meaning."""

from __future__ import annotations

import json
from dataclasses import asdict

from gradhound._diagnose.verdict import Verdict

FORMAT = 1


def as_json(verdict: Verdict) -> str:
    report = {
        "format": FORMAT,
        "status": verdict.status,
        "steps": verdict.steps,
        "not_watched": verdict.not_watched,
        "ignored": verdict.ignored,
        "findings": [asdict(finding) for finding in verdict.findings()],
    }
    return json.dumps(report, indent=2) + "\n"
