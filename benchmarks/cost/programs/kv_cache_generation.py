"""Inference only: nucleus sampling from a small GPT with a per-request KV cache."""

import json
import random
import sys
import tempfile
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
REQUESTS = max(1, round(120 * SCALE))
VOCAB, DIM, HEADS, LAYERS, CONTEXT = 256, 96, 4, 3, 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.qkv, self.proj = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM)
        self.mlp = nn.Sequential(nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM))

    def forward(self, x, past):
        b, t, _ = x.shape
        q, k, v = self.qkv(self.ln1(x)).view(b, t, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=past is None)
        x = x + self.proj(attended.transpose(1, 2).reshape(b, t, DIM))
        return x + self.mlp(self.ln2(x)), (k, v)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.pos = nn.Embedding(VOCAB, DIM), nn.Embedding(CONTEXT, DIM)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(DIM), nn.Linear(DIM, VOCAB)

    def forward(self, tokens, cache=None):
        offset = cache[0][0].size(2) if cache else 0
        x = self.tok(tokens) + self.pos(torch.arange(offset, offset + tokens.size(1)))
        new_cache = []
        for block, past in zip(self.blocks, cache or [None] * LAYERS):
            x, present = block(x, past)
            new_cache.append(present)
        return self.head(self.norm(x[:, -1])), new_cache


def nucleus(logits, p=0.9, temperature=0.7):
    probs, order = (logits / temperature).softmax(-1).sort(descending=True)
    probs = probs.masked_fill(probs.cumsum(-1) - probs > p, 0)
    return order.gather(1, torch.multinomial(probs, 1))


@torch.inference_mode()
def stream(model, prompt, max_new):
    token, cache = prompt, None
    for _ in range(max_new):
        logits, cache = model(token, cache)
        token = nucleus(logits)
        yield token[:, 0].tolist(), logits.log_softmax(-1).gather(1, token).mean().item()


def main():
    random.seed(0)
    model, total, count = GPT().eval(), 0.0, 0
    with tempfile.TemporaryFile("w") as out:
        for request in range(REQUESTS):
            prompt = torch.randint(VOCAB, (random.choice([2, 4, 6]), random.randint(4, 32)))
            completion = []
            for tokens, logp in stream(model, prompt, random.randint(32, 96)):
                completion.append(tokens)
                total, count = total + logp, count + 1
            out.write(json.dumps({"id": request, "completions": list(zip(*completion))}) + "\n")
            if request % 20 == 0:
                print(f"request {request} mean logp {total / count:.3f}", file=sys.stderr)
    return total / count


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
