"""FedAvg with a proximal term: a deep copy and a new optimizer per client per round."""

import copy
import logging
import random
import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
ROUNDS = max(1, round(80 * SCALE))
CLIENTS, PER_ROUND, MU = 20, 5, 0.01
log = logging.getLogger("fedavg")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.norm = nn.Linear(64, 128), nn.BatchNorm1d(128)
        self.fc2, self.head = nn.Linear(128, 64), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(F.relu(self.fc2(F.relu(self.norm(self.fc1(x))))))


class Client:
    def __init__(self, centres):
        mix = torch.distributions.Dirichlet(torch.full((10,), 0.5)).sample()
        self.y = torch.multinomial(mix, 32 * random.randint(3, 9), replacement=True)
        self.x = centres[self.y] + torch.randn(len(self.y), 64)

    def train(self, global_model, lr):
        model = copy.deepcopy(global_model).train()
        anchors = [p.detach() for p in global_model.parameters()]
        opt = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)
        for _ in range(2):
            for idx in torch.randperm(len(self.y)).split(32):
                opt.zero_grad(set_to_none=False)
                proximal = sum((p - a).square().sum() for p, a in zip(model.parameters(), anchors))
                loss = F.cross_entropy(model(self.x[idx]), self.y[idx]) + MU / 2 * proximal
                loss.backward()
                opt.step()
        return model.state_dict(), len(self.y)


def aggregate(updates):
    total = sum(n for _, n in updates)
    merged = {}
    for key, first in updates[0][0].items():
        merged[key] = sum(state[key] * (n / total) for state, n in updates).to(first.dtype)
    return merged


def main():
    logging.basicConfig(level=logging.INFO, format="%(name)s %(message)s")
    random.seed(0)
    centres = 0.35 * torch.randn(10, 64)
    clients = [Client(centres) for _ in range(CLIENTS)]
    y_test = torch.randint(10, (500,))
    x_test = centres[y_test] + torch.randn(500, 64)
    server, curve = Net().eval(), []
    for rnd in range(ROUNDS):
        updates = [c.train(server, 0.05 * 0.99**rnd) for c in random.sample(clients, PER_ROUND)]
        server.load_state_dict(aggregate(updates))
        with torch.inference_mode():
            curve.append(F.cross_entropy(server(x_test), y_test).item())
        if rnd % 20 == 0:
            log.info("round %d test loss %.4f", rnd, curve[-1])
    return curve[-1]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
