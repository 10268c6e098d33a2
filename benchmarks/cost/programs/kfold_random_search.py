"""Random hyper-parameter search with k-fold validation; the criterion is built inside the step."""

import copy
import random
import sys
import time
from dataclasses import dataclass

import torch
import torch.nn as nn

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
TRIALS = max(1, round(20 * SCALE))
FOLDS, EPOCHS, FEATURES, CLASSES = 3, 8, 30, 5


@dataclass
class Config:
    width: int
    depth: int
    dropout: float
    lr: float
    optimizer: str

    @classmethod
    def sample(cls):
        return cls(
            random.choice([32, 64, 128]),
            random.randint(1, 3),
            random.choice([0.0, 0.1, 0.3]),
            round(10 ** random.uniform(-3, -2), 4),
            random.choice(["AdamW", "RMSprop", "NAdam"]),
        )


def build(cfg):
    layers, n_in = [], FEATURES
    for _ in range(cfg.depth):
        layers += [nn.Linear(n_in, cfg.width), nn.LayerNorm(cfg.width), nn.GELU(), nn.Dropout(cfg.dropout)]
        n_in = cfg.width
    return nn.Sequential(*layers, nn.Linear(n_in, CLASSES))


def fit(cfg, x, y, x_val, y_val):
    model = build(cfg)
    opt = getattr(torch.optim, cfg.optimizer)(model.parameters(), lr=cfg.lr)
    sched = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=1)
    best, best_state = float("inf"), None
    for _ in range(EPOCHS):
        model.train()
        for idx in torch.randperm(len(x)).split(64):
            weight = 1 / (torch.bincount(y[idx], minlength=CLASSES) + 1.0)
            loss = nn.CrossEntropyLoss(weight=weight)(model(x[idx]), y[idx])
            opt.zero_grad()
            loss.backward()
            opt.step()
        model.eval()
        with torch.no_grad():
            val = nn.CrossEntropyLoss()(model(x_val), y_val).item()
        sched.step(val)
        if val < best:
            best, best_state = val, copy.deepcopy(model.state_dict())
    return best, best_state


def main():
    random.seed(0)
    x = torch.randn(1300, FEATURES)
    y = (torch.tanh(x @ torch.randn(FEATURES, 16) / 4) @ torch.randn(16, CLASSES)).argmax(1)
    x_test, y_test, x, y = x[1200:], y[1200:], x[:1200], y[:1200]
    fold_of = torch.randperm(len(x)) % FOLDS
    results, champion = [], None
    for trial in range(TRIALS):
        cfg, scores, states = Config.sample(), [], []
        for fold in range(FOLDS):
            held = fold_of == fold
            score, state = fit(cfg, x[~held], y[~held], x[held], y[held])
            scores.append(score)
            states.append(state)
        results.append((sum(scores) / FOLDS, cfg))
        if champion is None or results[-1][0] < champion[0]:
            champion = (*results[-1], states)
        print(f"trial {trial} {cfg} cv {results[-1][0]:.4f}", file=sys.stderr)
    model, probs = build(champion[1]).eval(), 0
    with torch.no_grad():
        for state in champion[2]:
            model.load_state_dict(state)
            probs = probs + model(x_test).softmax(1) / FOLDS
    return nn.NLLLoss()(probs.log(), y_test).item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
