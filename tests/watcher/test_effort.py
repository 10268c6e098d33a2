"""Closer looks stop once they tell nothing new. This counts them: their time is for benchmarks/cost."""

import pytest

COUNTING = """
import gc
from gradhound._watcher.session.watcher import Watcher
[watcher] = [each for each in gc.get_objects() if type(each) is Watcher]
looked, begins = [], watcher.events.backward_begins
watcher.events.backward_begins = lambda *call: (looked.append(watcher.run.trace.is_open), begins(*call))[1]
import atexit; atexit.register(lambda: print(len(looked), sum(looked)))
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
"""


@pytest.fixture
def effort(watch):
    """The backward calls that left the fast path, and those of them that were traced."""

    def run(source):
        result = watch(COUNTING + source)
        assert (result.status, result.alarms) == (0, []), result.stderr + result.text
        return tuple(map(int, result.stdout.split()))

    return run


def test_a_line_that_a_library_reaches_at_two_depths_takes_the_fast_path(effort):
    looked, _ = effort("""
library = {}
exec(compile("def deep(f): f()\\ndef step(f):\\n    f()\\n    deep(f)", "<library>", "exec"), library)
def closure(): opt.zero_grad(); model(torch.randn(4, 8)).sum().backward(); opt.step()
for _ in range(1000): library["step"](closure)
""")
    assert looked < 400


def test_an_optimizer_for_each_client_soon_takes_the_fast_path(watch):
    result = watch(f"""{COUNTING}
seen, learn = [], watcher.events.fast_path.learn
watcher.events.fast_path.learn = lambda owner, *rest: (seen.append(type(owner).__name__), learn(owner, *rest))
del opt
for client in range(1000):
    local = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        local.zero_grad(); model(torch.randn(4, 8)).sum().backward(); local.step()
print(watcher.run.optimizers.steps, seen.count("OptimizerState") < 300)
""")
    assert (result.stdout.splitlines()[0], result.alarms) == ("2000 True", []), result.stdout + result.text


def test_another_loops_steps_do_not_make_a_step_unusual(effort):
    _, traced = effort("""
for step in range(1, 1001):
    opt.zero_grad(); model(torch.randn(4, 8)).sum().backward(); opt.step()
    for _ in range(50 * (step % 50 == 0)):
        x = torch.randn(4, 8, requires_grad=True)
        torch.autograd.grad(model(x).sum(), x)
""")
    assert traced < 150


def test_a_holder_that_stops_growing_is_not_waited_for(effort):
    _, traced = effort("""
kept = []
for step in range(3000):
    opt.zero_grad(); model(torch.randn(4, 8)).sum().backward(); opt.step()
    if step in (60, 70): kept.append(torch.zeros(50_000))
""")
    assert traced < 500


@pytest.mark.parametrize("period", [40, 150])
def test_a_rare_store_is_still_seen_at_its_line(period, pair):
    source = f"""
    model, kept = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8)), {{}}
    def keep(table, value):
        table[len(table)] = value  # cause
    for step in range(1, 7 * {period}):
        model(torch.randn(4, 8)).sum().backward()
        if step % {period} == 0:
            with torch.set_grad_enabled(FAULT):
                keep(kept, model(torch.randn(1024, 8)).sum())
    """
    finding = pair(source, "retained-graph")
    assert not finding["cause"]["inferred"]


def test_rows_of_plain_values_are_counted_at_once_and_alike(watch):
    result = watch(f"""{COUNTING}
from gradhound._watcher.heap.search import Root, Search
rows = [[1000 + row + cell / 2 for cell in range(row % 9)] for row in range(900)]
def count(value):
    search = Search(watcher.run.user).extend([[(Root("rows", "rows"), value)]])
    return len(search.entries), sum(each.size for each in search.entries), search.entries[0].length
(few, size, length), (many, same_size, same_length) = count(rows), count(tuple(rows))
print(few, many, size == same_size, length == same_length)
rows[450].append(torch.ones(1))
print(count(rows)[0])
""")
    assert result.stdout.splitlines()[:2] == ["1 901 True True", "902"], result.stderr


def test_a_count_of_the_peak_does_not_walk_graphs_that_save_nothing(watch):
    result = watch("""
    model, kept = nn.Linear(8, 8), []
    for step in range(300):
        loss = model(torch.randn(4, 8)).square().sum()
        loss.backward()
        kept.append(loss)
    large = torch.ones(2**25)
    model.eval()
    print(sum(bool(each.grad_fn.metadata) for each in kept[-10:-1]))
    """)
    [peak] = result.report["peaks"]
    assert (result.stdout, peak["bytes"]) == ("0\n", pytest.approx(2**27, rel=0.05))
