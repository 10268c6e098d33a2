"""Second-order MAML on sinusoid regression, with first-order adaptation for validation."""

import math
import statistics
import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.func import functional_call

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
META_STEPS = max(2, int(1250 * SCALE))
TASKS, SHOTS, INNER_STEPS, INNER_LR = 4, 10, 2, 0.01


class SineTask:
    def __init__(self):
        self.amplitude = 0.1 + 2.9 * torch.rand(())
        self.phase = math.pi * torch.rand(())

    def sample(self, n):
        x = 10 * torch.rand(n, 1) - 5
        return x, self.amplitude * torch.sin(x + self.phase)


class MetaLearner:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))
        self.opt = torch.optim.Adam(self.net.parameters(), lr=2e-3)

    def loss(self, params, x, y):
        return F.mse_loss(functional_call(self.net, params, (x,)), y)

    def meta_step(self, tasks):
        losses = []
        for task in tasks:
            fast, support = dict(self.net.named_parameters()), task.sample(SHOTS)
            for _ in range(INNER_STEPS):
                grads = torch.autograd.grad(self.loss(fast, *support), list(fast.values()), create_graph=True)
                fast = {name: p - INNER_LR * g for (name, p), g in zip(fast.items(), grads)}
            losses.append(self.loss(fast, *task.sample(SHOTS)))
        meta_loss = torch.stack(losses).mean()
        self.opt.zero_grad()
        meta_loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 10.0)
        self.opt.step()
        return meta_loss.item()

    def test(self, task):
        fast = {name: p.detach().clone().requires_grad_() for name, p in self.net.named_parameters()}
        support = task.sample(SHOTS)
        for _ in range(5):
            grads = torch.autograd.grad(self.loss(fast, *support), list(fast.values()))
            with torch.no_grad():
                for p, g in zip(fast.values(), grads):
                    p -= INNER_LR * g
        with torch.no_grad():
            return self.loss(fast, *task.sample(100)).item()


def main():
    learner, held_out, running = MetaLearner(), [SineTask() for _ in range(10)], None
    for step in range(1, META_STEPS + 1):
        loss = learner.meta_step([SineTask() for _ in range(TASKS)])
        running = loss if running is None else 0.98 * running + 0.02 * loss
        if step % 100 == 0 or step == META_STEPS:
            val = statistics.mean(learner.test(task) for task in held_out)
            print(f"meta-step {step} train {running:.3f} val {val:.3f}", file=sys.stderr)
    return val


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
