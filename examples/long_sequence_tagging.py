import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 4
WIDTH, HEADS, LENGTH, TAGS = 64, 4, 384, 9
torch.set_num_threads(1)
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(len(x), LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        mixed = scores.softmax(dim=-1) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


model = nn.Sequential(nn.Embedding(500, WIDTH), *[Block() for _ in range(3)], nn.Linear(WIDTH, TAGS))
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(STEPS):
    tokens = torch.randint(500, (16, LENGTH))
    loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() % TAGS)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"result {loss.item():.4f}")
