"""PPO with vectorised rollouts, GAE and minibatch epochs."""

import sys
import time

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.distributions import Categorical

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
UPDATES = max(1, round(80 * SCALE))
ENVS, HORIZON, OBS, ACTIONS = 16, 64, 8, 4


class VecEnv:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.push = self.rng.normal(0, 0.2, (ACTIONS, OBS))
        self.state = self.rng.normal(size=(ENVS, OBS))

    def step(self, action):
        self.state = 0.95 * self.state + self.push[action]
        reward = -np.square(self.state).mean(1)
        done = self.rng.random(ENVS) < 0.03
        self.state[done] = self.rng.normal(size=(done.sum(), OBS))
        return self.state, reward, done


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(OBS, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, out))
            for out in (ACTIONS, 1)
        )

    def forward(self, obs):
        return Categorical(logits=self.actor(obs)), self.critic(obs).squeeze(-1)


@torch.no_grad()
def collect(env, agent):
    obs, rows = torch.tensor(env.state, dtype=torch.float32), []
    for _ in range(HORIZON):
        dist, value = agent(obs)
        action = dist.sample()
        nxt, reward, done = (torch.tensor(a, dtype=torch.float32) for a in env.step(action.numpy()))
        rows.append((obs, action, dist.log_prob(action), value, reward, done))
        obs = nxt
    states, actions, logps, values, rewards, dones = map(torch.stack, zip(*rows))
    adv, gae, next_value = torch.zeros_like(rewards), 0.0, agent(obs)[1]
    for t in reversed(range(HORIZON)):
        alive = 1 - dones[t]
        gae = rewards[t] + 0.99 * next_value * alive - values[t] + 0.99 * 0.95 * alive * gae
        adv[t], next_value = gae, values[t]
    return [x.flatten(0, 1) for x in (states, actions, logps, adv, adv + values)], rewards.mean().item()


def main():
    env, agent = VecEnv(), ActorCritic()
    opt = torch.optim.Adam(agent.parameters(), lr=1e-3, eps=1e-5)
    for update in range(UPDATES):
        opt.param_groups[0]["lr"] = 1e-3 * (1 - update / UPDATES)
        (obs, actions, old_logp, advantages, returns), reward = collect(env, agent)
        for _ in range(4):
            kls = []
            for idx in torch.randperm(len(obs)).split(128):
                dist, value = agent(obs[idx])
                log_ratio = dist.log_prob(actions[idx]) - old_logp[idx]
                ratio, adv = log_ratio.exp(), advantages[idx]
                adv = (adv - adv.mean()) / (adv.std() + 1e-8)
                policy_loss = -torch.min(ratio * adv, ratio.clamp(0.8, 1.2) * adv).mean()
                loss = policy_loss + 0.5 * F.mse_loss(value, returns[idx]) - 0.01 * dist.entropy().mean()
                opt.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                opt.step()
                with torch.no_grad():
                    kls.append((ratio - 1 - log_ratio).mean().item())
            if np.mean(kls) > 0.03:
                break
        if update % 20 == 0:
            print(f"update {update} reward {reward:.3f} kl {np.mean(kls):.4f}", file=sys.stderr)
    return reward


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
