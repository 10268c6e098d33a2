"""Programs whose pages the tests open. Each follows `support.runner.PREAMBLE`."""

from support.runner import PREAMBLE

MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(128, 512), nn.Linear(512, 128)

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        return x + self.down(hidden)

model = nn.Sequential(Block(), Block())
optimizer = torch.optim.Adam(model.parameters())
batch = torch.randn(256, 128)
"""

CLEAN = (
    MODEL
    + """
for step in range(24):
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
"""
)

# The batches get longer well after the steps that are traced.
LATE_PEAK = (
    MODEL
    + """
for step in range(80):
    model(torch.randn(16 if step < 70 else 4096, 128)).square().mean().backward()
"""
)

SPIKE_BESIDE_A_LEAK = (
    MODEL
    + """
scores = []
for step in range(40):
    scores.append(model(batch).mean())
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
spike = torch.ones(2**24).sum()
"""
)

_LEAKING_LOOP = """\
scores = []
for step in range(40):
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scores.append(model(batch).mean())
"""
LEAKING = MODEL + _LEAKING_LOOP
KILLED = LEAKING + "    if step == 35: __import__('os').kill(__import__('os').getpid(), 9)\n"

# Rank 0 starts rank 1, and they meet through a file and the loopback interface.
TWO_RANKS = (
    """
import os, subprocess, sys, torch.distributed as dist
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
rank = len(sys.argv) - 1
other = subprocess.Popen([sys.executable, sys.argv[0], "second"]) if rank == 0 else None
dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
"""
    + MODEL
    + """
parallel, scores = nn.parallel.DistributedDataParallel(model), []
for step in range(24):
    parallel(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        scores.append(model(batch).mean())
dist.destroy_process_group()
if other: other.wait()
"""
)

LIBRARY = """
class Meter:
    def __init__(self):
        self.seen = []

    def update(self, value):
        self.seen.append(value)
"""

USES_LIBRARY = (
    """
import sys
sys.path.insert(0, "site-packages")
import meters
"""
    + MODEL
    + """
meter = meters.Meter()
for step in range(24):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    meter.update(model(batch).mean())
"""
)

NOTEBOOK = f"""
from pathlib import Path
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

Path("ipython").mkdir()
shell = InteractiveShell.instance(ipython_dir="ipython", config=Config(HistoryManager=Config(enabled=False)))
shell.display_pub.publish = lambda data: Path("output.html").write_text(data["text/html"], encoding="utf-8")
for cell in ("%load_ext gradhound", {PREAMBLE + MODEL!r}, "%%gradhound\\n" + {_LEAKING_LOOP!r}):
    shell.run_cell(cell, store_history=True).raise_error()
"""
