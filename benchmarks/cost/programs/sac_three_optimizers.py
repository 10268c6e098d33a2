"""Soft actor-critic: twin critics, learned temperature, preallocated ring buffer."""

import copy
import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
STEPS = max(20, int(2200 * SCALE))
OBS, ACT, ENVS, CAPACITY = 6, 2, 8, 4096


def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, n_out))


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(OBS, 2 * ACT)

    def forward(self, obs):
        mean, log_std = self.net(obs).chunk(2, -1)
        dist = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        u = dist.rsample()
        action = torch.tanh(u)
        return action, (dist.log_prob(u) - torch.log(1 - action**2 + 1e-6)).sum(-1, keepdim=True)


class TwinQ(nn.Module):
    def __init__(self):
        super().__init__()
        self.q1, self.q2 = mlp(OBS + ACT, 1), mlp(OBS + ACT, 1)

    def forward(self, obs, action):
        x = torch.cat([obs, action], -1)
        return self.q1(x), self.q2(x)


class SAC:
    def __init__(self):
        self.actor, self.critic = Actor(), TwinQ()
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = torch.tensor(-1.5, requires_grad=True)
        self.actor_opt = torch.optim.Adam(self.actor.parameters(), lr=5e-4)
        self.critic_opt = torch.optim.Adam(self.critic.parameters(), lr=1e-3)
        self.alpha_opt = torch.optim.Adam([self.log_alpha], lr=5e-4)

    def update(self, obs, action, reward, nxt):
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            next_action, next_logp = self.actor(nxt)
            y = reward + 0.95 * (torch.min(*self.target(nxt, next_action)) - alpha * next_logp)
        q1, q2 = self.critic(obs, action)
        critic_loss = F.mse_loss(q1, y) + F.mse_loss(q2, y)
        self.critic_opt.zero_grad()
        critic_loss.backward()
        self.critic_opt.step()

        self.critic.requires_grad_(False)
        pi, logp = self.actor(obs)
        actor_loss = (alpha * logp - torch.min(*self.critic(obs, pi))).mean()
        self.actor_opt.zero_grad()
        actor_loss.backward()
        self.actor_opt.step()
        self.critic.requires_grad_(True)

        alpha_loss = -(self.log_alpha * (logp.detach() - ACT)).mean()
        self.alpha_opt.zero_grad()
        alpha_loss.backward()
        self.alpha_opt.step()

        with torch.no_grad():
            for p, target_p in zip(self.critic.parameters(), self.target.parameters()):
                target_p.lerp_(p, 0.01)
        return {"critic": critic_loss.item(), "actor": actor_loss.item(), "alpha": alpha.item()}


def main():
    agent, control, obs = SAC(), 0.2 * torch.randn(ACT, OBS), torch.randn(ENVS, OBS)
    buffer = torch.zeros(CAPACITY, 2 * OBS + ACT + 1)
    for step in range(STEPS):
        with torch.no_grad():
            action, _ = agent.actor(obs)
        nxt = 0.9 * obs + action @ control + 0.1 * torch.randn_like(obs)
        reward = -nxt.square().mean(1, keepdim=True)
        pos = step * ENVS % CAPACITY
        buffer[pos : pos + ENVS] = torch.cat([obs, action, reward, nxt], 1)
        obs = nxt
        batch = buffer[torch.randint(min(CAPACITY, (step + 1) * ENVS), (128,))]
        stats = agent.update(*batch.split([OBS, ACT, 1, OBS], 1))
        if step % 500 == 0:
            print(step, {k: round(v, 4) for k, v in stats.items()}, file=sys.stderr)
    return stats["critic"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
