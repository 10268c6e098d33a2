"""WGAN-GP on a ring of Gaussians: five critic steps per generator step."""

import math
import os
import sys
import tempfile
import time

import torch
import torch.nn as nn

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
ITERS = max(2, int(530 * SCALE))
BATCH, LATENT, N_CRITIC = 128, 16, 5


def real_batch(n):
    angle = torch.randint(8, (n,)) * (math.pi / 4)
    return 2 * torch.stack([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(n, 2)


class MLP(nn.Sequential):
    def __init__(self, *sizes):
        layers = []
        for a, b in zip(sizes, sizes[1:]):
            layers += [nn.Linear(a, b), nn.LeakyReLU(0.2)]
        super().__init__(*layers[:-1])


def gradient_penalty(critic, real, fake):
    eps = torch.rand(len(real), 1)
    mixed = (eps * real + (1 - eps) * fake).requires_grad_(True)
    score = critic(mixed)
    (grad,) = torch.autograd.grad(score, mixed, torch.ones_like(score), create_graph=True)
    return (grad.norm(2, dim=1) - 1).square().mean()


@torch.no_grad()
def sliced_wasserstein(gen, noise, real, directions):
    a = (gen(noise) @ directions).sort(0).values
    b = (real @ directions).sort(0).values
    return (a - b).abs().mean().item()


def main():
    gen, critic = MLP(LATENT, 128, 128, 2), MLP(2, 128, 128, 1)
    opt_g = torch.optim.Adam(gen.parameters(), lr=3e-4, betas=(0.5, 0.9))
    opt_d = torch.optim.Adam(critic.parameters(), lr=3e-4, betas=(0.5, 0.9))
    fixed = torch.randn(512, LATENT), real_batch(512), torch.randn(2, 16)
    history = {"d": [], "g": []}
    with tempfile.TemporaryDirectory() as out:
        for it in range(ITERS):
            critic.requires_grad_(True)
            for _ in range(N_CRITIC):
                real = real_batch(BATCH)
                with torch.no_grad():
                    fake = gen(torch.randn(BATCH, LATENT))
                d_loss = critic(fake).mean() - critic(real).mean() + gradient_penalty(critic, real, fake)
                opt_d.zero_grad()
                d_loss.backward()
                opt_d.step()
            critic.requires_grad_(False)
            g_loss = -critic(gen(torch.randn(BATCH, LATENT))).mean()
            opt_g.zero_grad()
            g_loss.backward()
            opt_g.step()
            history["d"].append(d_loss.item())
            history["g"].append(g_loss.item())
            if it % 100 == 0:
                print(f"iter {it} swd {sliced_wasserstein(gen, *fixed):.4f}", file=sys.stderr)
                state = {"gen": gen.state_dict(), "critic": critic.state_dict(), "history": history}
                torch.save(state, os.path.join(out, "last.pt"))
    return sliced_wasserstein(gen, *fixed)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
