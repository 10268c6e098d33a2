"""One training loop, for run.py: `workload.py NAME STEPS [OPTIONS]`. Prints its figures."""

import argparse
import json
import sys
import threading
import time

import psutil
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("name", choices=["transformer", "mlp", "agent", "leak", "replay", "cycle", "tiny"])
parser.add_argument("steps", type=int)
parser.add_argument("--anomaly", action="store_true")
parser.add_argument("--objects", type=int, default=0, help="keep this many Python objects alive")
parser.add_argument("--turn", type=int, help="wait for a line of input before each run of this many steps")
parser.add_argument("--device", default="cpu")
options = parser.parse_args()


class Record:
    def __init__(self, index):
        self.name, self.boxes = f"image-{index}", [(index, 0.5), [index]]


def build():
    if options.name == "transformer" and options.device != "cpu":
        layers = [nn.TransformerEncoderLayer(1024, 16, 4096, 0.0, batch_first=True) for _ in range(8)]
        return nn.Sequential(*layers), torch.randn(16, 512, 1024)
    if options.name == "transformer":
        layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(4)]
        return nn.Sequential(*layers), torch.randn(8, 64, 128)
    if options.name == "tiny":
        return nn.Linear(1, 1, bias=False), torch.randn(1, 1)
    return nn.Sequential(*[layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.ReLU())]), torch.randn(64, 64)


def act(model, data, step):
    """As in reinforcement learning: the mode is switched twice a step, and graphs differ in size."""
    model.eval()
    with torch.no_grad():
        model(data[:1])
    model.train()
    for _ in range(step * step % 7):
        data = model[0](data)
    return data


def supervisor_seconds():
    parent = psutil.Process().parent()
    return ("gradhound" in parent.cmdline()) * sum(parent.cpu_times()[:2])


def clock():
    """CPU time on the CPU, which other processes disturb less. On a device, elapsed time."""
    if options.device == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def wait_for_turn():
    """Returns the time that this took."""
    began = clock()
    print("ready", flush=True)
    sys.stdin.readline()
    return clock() - began


def train():
    start = clock() + supervisor_seconds()  # moved on by each wait for a turn
    model, data = (each.to(options.device) for each in build())
    kind = torch.optim.SGD if options.name == "tiny" else torch.optim.Adam
    optimizer, kept = kind(model.parameters(), lr=1e-5), []
    longest, resident, marks = 0.0, [], []
    for step in range(1, options.steps + 1):
        if options.turn and step % options.turn == 0:
            start += wait_for_turn()
        began = time.thread_time()
        output = model(act(model, data, step) if options.name == "agent" else data)
        loss = (output - data).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if options.name == "leak":
            kept.append(loss)
        elif options.name == "replay":
            kept.append((output[0].detach().clone(), step, loss.item()))
        elif options.name == "cycle":
            note = Record(step)
            note.itself, note.output = note, output.detach().repeat(16, 1)
        longest = max(longest, time.thread_time() - began)
        if step in (options.steps // 10, options.steps):
            resident.append(psutil.Process().memory_info().rss)
            marks.append(clock() + supervisor_seconds() - start)
    usual = (marks[1] - marks[0]) / (options.steps - options.steps // 10)
    return {"step": usual, "longest": longest, "resident": resident, "seconds": marks[1]}


torch.set_num_threads(1)
torch.manual_seed(0)
# Real programs have threads, which makes malloc and locks slower. One that is held to one core would have none.
threading.Thread(target=threading.Event().wait, daemon=True).start()
torch.autograd.set_detect_anomaly(options.anomaly, check_nan=False)
torch.optim.SGD([torch.zeros(1)]).step()  # the first optimizer imports for a second or more
# Five objects a record, in shards that are short enough to be searched whole.
dataset = [[Record(index) for index in range(1000)] for _ in range(options.objects // 5000)]
if options.device != "cpu":  # starting the device and loading its libraries varies by more than we add
    torch.backends.cuda.matmul.allow_tf32 = True
    warm_up = torch.ones(64, 64, device=options.device, requires_grad=True)
    nn.functional.linear(warm_up, warm_up, warm_up[0]).sum().backward()
if options.turn:
    wait_for_turn()
print(json.dumps(train()))
