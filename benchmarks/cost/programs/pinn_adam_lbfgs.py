"""Physics-informed network for the Burgers equation: Adam, then L-BFGS."""

import math
import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
ADAM_STEPS = max(5, int(2000 * SCALE))
LBFGS_STEPS = max(1, round(80 * SCALE))
NU = 0.05 / math.pi


def derivative(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


class Burgers(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, width),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, 1),
        )
        x, t = torch.linspace(-1, 1, 64)[:, None], torch.rand(64, 1)
        initial, walls = torch.cat([x, 0 * x], 1), torch.cat([x.sign(), t], 1)
        self.register_buffer("edge", torch.cat([initial, walls]))
        self.register_buffer("edge_u", torch.cat([-torch.sin(math.pi * x), 0 * t]))

    def forward(self, xt):
        return self.net(xt)

    def loss(self, points):
        xt = points.detach().requires_grad_(True)
        u = self(xt)
        u_x, u_t = derivative(u, xt).split(1, 1)
        u_xx = derivative(u_x, xt)[:, :1]
        residual = u_t + u * u_x - NU * u_xx
        return residual.square().mean() + 10 * F.mse_loss(self(self.edge), self.edge_u)


def collocation(n):
    return torch.rand(n, 2) * torch.tensor([2.0, 1.0]) - torch.tensor([1.0, 0.0])


def main():
    model, history = Burgers(), []
    params = list(model.parameters())
    adam = torch.optim.Adam(params, lr=3e-3)
    sched = torch.optim.lr_scheduler.ExponentialLR(adam, 0.1 ** (1 / ADAM_STEPS))
    for step in range(ADAM_STEPS):
        adam.zero_grad()
        loss = model.loss(collocation(400))
        loss.backward(inputs=params)
        adam.step()
        sched.step()
        history.append(loss.item())
        if step % 500 == 0:
            print(f"adam {step} loss {history[-1]:.4e}", file=sys.stderr)

    points = collocation(600)
    lbfgs = torch.optim.LBFGS(
        params, max_iter=10, history_size=30, tolerance_grad=0, tolerance_change=1e-12, line_search_fn="strong_wolfe"
    )

    def closure():
        lbfgs.zero_grad()
        loss = model.loss(points)
        loss.backward(inputs=params)
        return loss

    for step in range(LBFGS_STEPS):
        history.append(lbfgs.step(closure).item())
        if step % 20 == 0:
            print(f"lbfgs {step} loss {history[-1]:.4e}", file=sys.stderr)
    with torch.no_grad():
        return F.l1_loss(model(model.edge), model.edge_u).item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
