"""Reported bytes agree with glibc's allocator, read by the program itself in a run that is not watched."""

import ctypes

import pytest
from support.runner import write_program

from gradhound._capture.names import captures_in
from gradhound._capture.reader import read_capture
from gradhound._capture.records import Holding, Loop, Peak

pytestmark = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc")

PROGRAM = """
import ctypes
class Info(ctypes.Structure): _fields_ = [(str(index), ctypes.c_size_t) for index in range(10)]
read = ctypes.CDLL(None).mallinfo2; read.restype = Info
def in_use(): info = read(); return getattr(info, "4") + getattr(info, "7")
model = nn.Sequential(*[nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(16)])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def main(steps=60):
    kept, state = [], torch.zeros(256, 64)
    for step in range(steps):
        loss = model(torch.randn(256, 64)).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        {leak}
        if step == 9: early = in_use()
    full = in_use()
    del kept, state, loss
    print((full - early) // (steps - 10), full - in_use())
main()
"""
LEAKS = {
    "saved tensors": "kept.append(model(torch.randn(256, 64)).sum())",
    "graph nodes alone": "kept.append(loss)",
    "a chain": "state = model(state)",
    "one storage under several views": "big = torch.randn(512, 512); kept.append((big[0], big[1], big[:, 0])); del big",
}


@pytest.mark.parametrize("name", LEAKS)
def test_bytes_agree_with_the_allocator(name, zygote, watch, tmp_path):
    source = PROGRAM.format(leak=LEAKS[name])
    rate, total = map(int, zygote.run(write_program(tmp_path, source), watched=False).stdout.split())
    [finding] = watch(source).alarms
    [memory] = finding["memory"]
    assert memory["device"] == "cpu"
    assert memory["bytes_per_step"] == pytest.approx(rate, rel=0.1)
    assert memory["bytes"] == pytest.approx(total, rel=0.1)


def test_the_peak_of_a_healthy_run_adds_up(watch, tmp_path):
    """It is too small to be sampled, so only censuses count it, and no count lands inside a statement."""
    source = """
    model, data = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Tanh()), torch.randn(1024, 256)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(4):
        loss = model(data).sum()
        loss.backward(); optimizer.step(); optimizer.zero_grad(set_to_none=False)
    """
    watch(source)
    evidence = read_capture(*captures_in(tmp_path))
    peak = evidence.get(Peak, "cpu")
    sizes = {(row.part, row.name): row.size for row in peak.rows}
    known = {
        ("parameters", ""): 1,
        ("gradients", ""): 1,
        ("optimizer", ""): 1,
        ("holder", "data"): 4,
        ("saved", "<module>"): 4,
    }
    assert {key: sizes[key] / 2**18 for key in known} == known
    reading = next(each for each in evidence.get(Loop, "0").readings if each.step == peak.step)
    assert sum(sizes.values()) == reading.allocated["cpu"]


def test_a_tensor_subclass_that_is_half_built_holds_nothing(watch):
    """A count may land in its constructor. This one gives its device from attributes that it lacks so far."""
    result = watch("""
    from torch._subclasses import FakeTensor
    unfinished = torch.Tensor._make_subclass(FakeTensor, torch.empty(4, device="meta"), dispatch_device=True)
    model = nn.Linear(4, 4)
    for _ in range(5):
        model(torch.ones(4)).sum().backward()
    """)
    assert (result.status, result.report["steps"], result.report["findings"]) == (0, 5, [])


def test_a_chains_sketch_has_the_edge_from_one_step_to_the_next(watch, tmp_path):
    source = """
    cell, state = nn.Linear(8, 8), {"h": torch.zeros(8)}
    for _ in range(20):
        mixed = cell(state["h"])
        state["h"] = mixed.tanh()
    """
    watch(source)
    holding = next(each for each in read_capture(*captures_in(tmp_path)).all(Holding) if each.holder == "state['h']")
    assert [(link.text, link.kind) for link in holding.links] == [("state", "dict"), ("['h']", "Tensor")]
    stages = [(each.line.source.split()[0], each.earlier, each.held, each.inputs) for each in holding.sketch]
    assert stages == [('state["h"]', True, False, ()), ("mixed", False, False, (0,)), ('state["h"]', False, True, (1,))]
