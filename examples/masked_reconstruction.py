import sys

import torch
from torch import nn

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 200
torch.set_num_threads(1)
torch.manual_seed(0)


def readings(count):
    phase = 6 * torch.rand(count, 1)
    return torch.sin(phase + torch.linspace(0, 6, 12))


def masked_error(model, series):
    hidden = torch.rand_like(series) < 0.1
    guess = model(series.masked_fill(hidden, 0))
    return ((guess - series).square() * hidden).sum() / hidden.sum()


model = nn.Sequential(nn.Linear(12, 64), nn.GELU(), nn.Linear(64, 12))
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(STEPS):
    loss = masked_error(model, readings(3))
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
print(f"result {loss.item():.6f}")
