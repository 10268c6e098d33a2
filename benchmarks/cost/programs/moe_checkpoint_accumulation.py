"""Sparse mixture of experts (some idle in each step) with activation checkpointing and accumulation."""

import sys
import time
from collections import Counter

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
UPDATES = max(2, int(320 * SCALE))
ACCUMULATE, DIM, EXPERTS, DOMAINS = 4, 48, 12, 8


def feed_forward():
    return nn.Sequential(nn.Linear(DIM, 2 * DIM), nn.GELU(), nn.Linear(2 * DIM, DIM))


class SwitchLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(DIM, EXPERTS, bias=False)
        self.experts = nn.ModuleList(feed_forward() for _ in range(EXPERTS))
        self.usage = Counter()

    def forward(self, x):
        probs = self.router(x).softmax(-1)
        gate, choice = probs.max(-1)
        out = torch.zeros_like(x)
        for e in choice.unique().tolist():
            rows = (choice == e).nonzero().squeeze(1)
            out.index_add_(0, rows, gate[rows, None] * self.experts[e](x[rows]))
            if self.training:
                self.usage[e] += len(rows)
        load = torch.bincount(choice, minlength=EXPERTS) / len(x)
        return x + out, EXPERTS * (load * probs.mean(0)).sum()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.moe, self.head = nn.Linear(16, DIM), SwitchLayer(), nn.Linear(DIM, 4)
        self.trunk = nn.ModuleList(nn.Sequential(nn.LayerNorm(DIM), feed_forward(), nn.Dropout(0.05)) for _ in range(2))

    def forward(self, x):
        h = self.stem(x)
        for block in self.trunk:
            h = h + (checkpoint(block, h, use_reentrant=False) if self.training else block(h))
        h, balance = self.moe(h)
        return self.head(h), balance


class Domains:
    def __init__(self):
        self.centres, self.maps = torch.randn(DOMAINS, 16), torch.randn(DOMAINS, 16, 4) / 4

    def batch(self, domain, n=32):
        x = self.centres[domain] + 0.5 * torch.randn(n, 16)
        return x, torch.tanh(x @ self.maps[domain])


def main():
    data, model = Domains(), Model()
    valid = [data.batch(d) for d in range(DOMAINS)]
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    opt = torch.optim.AdamW(groups, lr=2e-3)
    for micro in range(1, UPDATES * ACCUMULATE + 1):
        x, y = data.batch(torch.randint(DOMAINS, ()).item())
        pred, balance = model(x)
        ((F.mse_loss(pred, y) + 0.003 * balance) / ACCUMULATE).backward()
        if micro % ACCUMULATE == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            opt.step()
            opt.zero_grad()
        if micro % (40 * ACCUMULATE) == 0 or micro == UPDATES * ACCUMULATE:
            idle = EXPERTS - len(model.moe.usage)
            model.moe.usage.clear()
            model.eval()
            with torch.no_grad():
                val = sum(F.mse_loss(model(vx)[0], vy).item() for vx, vy in valid) / DOMAINS
            model.train()
            print(f"update {micro // ACCUMULATE} val {val:.4f} idle experts {idle}", file=sys.stderr)
    return val


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
