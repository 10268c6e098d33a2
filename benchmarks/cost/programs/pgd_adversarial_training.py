"""PGD adversarial training of a small CNN, with clean and robust validation."""

import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
EPOCHS = max(1, round(30 * SCALE))
EPS = 0.06


class AverageMeter:
    def __init__(self):
        self.sum, self.count = 0.0, 0

    def update(self, value, n=1):
        self.sum += value * n
        self.count += n

    @property
    def avg(self):
        return self.sum / self.count


def make_data(prototypes, n):
    y = torch.randint(10, (n,))
    return TensorDataset((0.5 + 0.12 * prototypes[y] + 0.2 * torch.randn(n, 1, 12, 12)).clamp(0, 1), y)


def pgd(model, x, y, steps):
    adv = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp(0, 1)
    for _ in range(steps):
        adv.requires_grad_(True)
        with torch.enable_grad():
            (grad,) = torch.autograd.grad(F.cross_entropy(model(adv), y), adv)
        adv = adv.detach() + 2 * EPS / steps * grad.sign()
        adv = torch.clamp(adv, x - EPS, x + EPS).clamp(0, 1)
    return adv


@torch.no_grad()
def validate(model, loader):
    model.eval()
    clean, robust = AverageMeter(), AverageMeter()
    for x, y in loader:
        for meter, inputs in ((clean, x), (robust, pgd(model, x, y, 7))):
            meter.update((model(inputs).argmax(1) == y).float().mean().item(), len(y))
    return clean.avg, robust.avg


def main():
    prototypes = torch.randn(10, 1, 12, 12)
    train = DataLoader(make_data(prototypes, 1000), batch_size=24, shuffle=True)
    valid = DataLoader(make_data(prototypes, 150), batch_size=64)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 16, 3, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(16 * 36, 10),
    )
    opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    sched = torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=EPOCHS * len(train))
    for epoch in range(EPOCHS):
        losses = AverageMeter()
        for x, y in train:
            model.eval()
            adv = pgd(model, x, y, 3)
            model.train()
            loss = F.cross_entropy(model(adv), y)
            opt.zero_grad()
            loss.backward()
            opt.step()
            sched.step()
            losses.update(loss.item(), len(y))
        clean, robust = validate(model, valid)
        print(f"epoch {epoch} loss {losses.avg:.3f} clean {clean:.3f} robust {robust:.3f}", file=sys.stderr)
    return losses.avg


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
