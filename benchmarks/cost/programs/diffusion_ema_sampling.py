"""DDPM on a spiral with self-conditioning, EMA weights and periodic ancestral sampling."""

import math
import os
import sys
import tempfile
import time

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
STEPS = max(5, int(2700 * SCALE))
TIMESTEPS, DIM = 100, 96


def spiral(n):
    r = torch.rand(n).sqrt()
    return 2 * r[:, None] * torch.stack([(9 * r).cos(), (9 * r).sin()], 1) + 0.03 * torch.randn(n, 2)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("freqs", torch.exp(-math.log(1000) * torch.arange(16) / 16))
        self.inp, self.out = nn.Linear(4 + 32, DIM), nn.Linear(DIM, 2)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, DIM), nn.SiLU(), nn.Linear(DIM, DIM)) for _ in range(2)
        )

    def forward(self, x, t, guess):
        angle = t[:, None] * self.freqs
        h = self.inp(torch.cat([x, guess, angle.sin(), angle.cos()], 1))
        for block in self.blocks:
            h = h + block(h)
        return self.out(h)


class Diffusion:
    def __init__(self):
        self.beta = torch.linspace(1e-3, 0.1, TIMESTEPS)
        self.alpha_bar = (1 - self.beta).cumprod(0)

    def loss(self, model, x0):
        t, noise = torch.randint(TIMESTEPS, (len(x0),)), torch.randn_like(x0)
        a = self.alpha_bar[t, None]
        x, guess = a.sqrt() * x0 + (1 - a).sqrt() * noise, torch.zeros_like(x0)
        if torch.rand(()) < 0.5:
            with torch.no_grad():
                guess = model(x, t, guess)
        return F.mse_loss(model(x, t, guess), noise)

    @torch.no_grad()
    def sample(self, model, n):
        x, eps = torch.randn(n, 2), torch.zeros(n, 2)
        for t in reversed(range(TIMESTEPS)):
            eps = model(x, torch.full((n,), t), eps)
            x = (x - self.beta[t] / (1 - self.alpha_bar[t]).sqrt() * eps) / (1 - self.beta[t]).sqrt()
            if t > 0:
                x = x + self.beta[t].sqrt() * torch.randn_like(x)
        return x


def main():
    model, diffusion, reference = Denoiser(), Diffusion(), spiral(1000)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.98)).requires_grad_(False).eval()
    opt = torch.optim.AdamW(model.parameters(), lr=2e-3)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, STEPS)
    running = torch.zeros(())
    with tempfile.TemporaryDirectory() as out:
        for step in range(1, STEPS + 1):
            loss = diffusion.loss(model, spiral(128))
            opt.zero_grad()
            loss.backward()
            opt.step()
            sched.step()
            ema.update_parameters(model)
            running.lerp_(loss.detach(), 0.02)
            if step % 250 == 0 or step == STEPS:
                distance = torch.cdist(diffusion.sample(ema, 128), reference).amin(1).mean().item()
                print(f"step {step} loss {running.item():.4f} distance {distance:.4f}", file=sys.stderr)
                state = {"model": model.state_dict(), "ema": ema.state_dict(), "opt": opt.state_dict()}
                torch.save(state, os.path.join(out, "ckpt.pt"))
    return distance


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
