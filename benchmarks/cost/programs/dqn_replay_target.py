"""Double DQN on a point-mass task, with a bounded replay buffer and a target network."""

import copy
import random
import sys
import time
from collections import deque, namedtuple

import torch
import torch.nn as nn
import torch.nn.functional as F

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
STEPS = max(100, int(3600 * SCALE))
Transition = namedtuple("Transition", "state action reward next_state done")


class PointMass:
    MOVES = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]

    def reset(self):
        self.x, self.y, self.t = random.uniform(-1, 1), random.uniform(-1, 1), 0
        return torch.tensor([self.x, self.y, 0.0])

    def step(self, action):
        dx, dy = self.MOVES[action]
        self.x, self.y, self.t = self.x + 0.1 * dx, self.y + 0.1 * dy, self.t + 1
        dist = (self.x**2 + self.y**2) ** 0.5
        return torch.tensor([self.x, self.y, self.t / 40]), -dist, dist < 0.1 or self.t >= 40


class DuelingNet(nn.Module):
    def __init__(self, hidden=128):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU())
        self.value, self.advantage = nn.Linear(hidden, 1), nn.Linear(hidden, 5)

    def forward(self, x):
        h = self.body(x)
        adv = self.advantage(h)
        return self.value(h) + adv - adv.mean(-1, keepdim=True)


class Agent:
    def __init__(self):
        self.net = DuelingNet()
        self.target = copy.deepcopy(self.net).requires_grad_(False)
        self.opt = torch.optim.Adam(self.net.parameters(), lr=1e-3)
        self.memory = deque(maxlen=2000)

    def act(self, state, eps):
        if random.random() < eps:
            return random.randrange(5)
        with torch.no_grad():
            return self.net(state).argmax().item()

    def learn(self):
        batch = Transition(*zip(*random.sample(self.memory, 64)))
        state, nxt = torch.stack(batch.state), torch.stack(batch.next_state)
        with torch.no_grad():
            best = self.net(nxt).argmax(1, keepdim=True)
            future = self.target(nxt).gather(1, best).squeeze(1)
            y = torch.tensor(batch.reward) + 0.95 * future * ~torch.tensor(batch.done)
        q = self.net(state).gather(1, torch.tensor(batch.action)[:, None]).squeeze(1)
        loss = F.smooth_l1_loss(q, y)
        self.opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(self.net.parameters(), 10)
        self.opt.step()
        return loss.item()


def main():
    random.seed(0)
    env, agent = PointMass(), Agent()
    returns, total, loss = [], 0.0, 0.0
    state = env.reset()
    for step in range(1, STEPS + 1):
        action = agent.act(state, max(0.05, 1 - 2 * step / STEPS))
        nxt, reward, done = env.step(action)
        agent.memory.append(Transition(state, action, reward, nxt, done))
        state, total = nxt, total + reward
        if done:
            returns.append(total)
            state, total = env.reset(), 0.0
        if len(agent.memory) >= 64:
            loss = agent.learn()
        if step % 200 == 0:
            agent.target.load_state_dict(agent.net.state_dict())
        if step % 1000 == 0:
            print(f"step {step} loss {loss:.4f} return {returns[-1]:.2f}", file=sys.stderr)
    return sum(returns[-20:]) / len(returns[-20:])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
