"""Tied-weight LSTM language model with truncated BPTT and hand-written SGD."""

import math
import os
import random
import sys
import tempfile
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
EPOCHS = max(1, round(20 * SCALE))
VOCAB, DIM, BPTT, BATCH = 100, 64, 24, 16


def corpus(n):
    tokens = [0]
    for _ in range(n - 1):
        tokens.append((tokens[-1] * 7 + random.choice([1, 1, 1, 2, 5])) % VOCAB)
    return torch.tensor(tokens).view(BATCH, -1).t().contiguous()


def windows(data):
    for i in range(0, len(data) - 1, BPTT):
        n = min(BPTT, len(data) - 1 - i)
        yield data[i : i + n], data[i + 1 : i + 1 + n].flatten()


class RNNModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(VOCAB, DIM), nn.Dropout(0.1)
        self.rnn = nn.LSTM(DIM, DIM, num_layers=2)
        self.decoder = nn.Linear(DIM, VOCAB)
        self.decoder.weight = self.embed.weight
        nn.init.uniform_(self.embed.weight, -0.3, 0.3)

    def forward(self, x, hidden):
        out, hidden = self.rnn(self.drop(self.embed(x)), hidden)
        return self.decoder(self.drop(out)).flatten(0, 1), hidden


def train_epoch(model, data, lr):
    model.train()
    hidden = None
    for x, y in windows(data):
        model.zero_grad()
        logits, hidden = model(x, hidden)
        F.cross_entropy(logits, y).backward()
        hidden = tuple(h.detach() for h in hidden)
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        with torch.no_grad():
            for p in model.parameters():
                p.add_(p.grad, alpha=-lr)


@torch.no_grad()
def evaluate(model, data):
    model.eval()
    hidden, total, count = None, 0.0, 0
    for x, y in windows(data):
        logits, hidden = model(x, hidden)
        total += F.cross_entropy(logits, y, reduction="sum").item()
        count += len(y)
    return total / count


def main():
    random.seed(0)
    train, valid = corpus(BATCH * 1350), corpus(BATCH * 200)
    model, lr, best = RNNModel(), 5.0, math.inf
    with tempfile.TemporaryDirectory() as out:
        path = os.path.join(out, "best.pt")
        for epoch in range(EPOCHS):
            train_epoch(model, train, lr)
            val = evaluate(model, valid)
            print(f"| epoch {epoch:3d} | lr {lr:.3f} | ppl {math.exp(val):.2f}", file=sys.stderr)
            if val < best:
                best = val
                torch.save(model.state_dict(), path)
            else:
                lr = max(lr / 2, 0.05)
        model.load_state_dict(torch.load(path))
    return evaluate(model, valid)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
