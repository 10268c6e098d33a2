"""What happens before the program's first step. Its time is for benchmarks/cost."""

import pytest
from support.runner import gradhound, python


def test_the_program_starts_before_the_slow_imports(tmp_path):
    source = "import sys, gradhound._cli; print(*sys.modules)"
    loaded = python(tmp_path, "-c", source).stdout.split()
    assert "gradhound._cli.run" in loaded
    assert {"gradhound._capture.records", "gradhound._diagnose.verdict", "dataclasses"}.isdisjoint(loaded)


@pytest.mark.parametrize("collects", [True, False])
def test_loading_the_watcher_sets_off_no_collection(collects, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import gc, sys
{"" if collects else "gc.disable()"}
early = []
gc.callbacks.append(lambda *_: early.append(
    "gradhound._launch.arrival" in sys.modules and "gradhound._watcher.session.heartbeat" not in sys.modules
))
import torch
torch.ones(1, requires_grad=True).sum().backward()
print(gc.isenabled(), any(early))
""")
    result = gradhound(tmp_path, "run", "train.py")
    assert (result.stdout, result.report["status"]) == (f"{collects} False\n", "complete")
