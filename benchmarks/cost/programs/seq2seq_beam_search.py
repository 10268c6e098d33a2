"""Attention GRU that reverses variable-length sequences, with periodic beam search."""

import random
import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
STEPS = max(5, int(1300 * SCALE))
PAD, BOS, EOS, VOCAB, DIM = 0, 1, 2, 24, 48


def make_batch(n):
    longest = random.randint(3, 11)
    seqs = [torch.randint(3, VOCAB, (random.randint(2, longest),)) for _ in range(n)]
    targets = [torch.cat([torch.tensor([BOS]), s.flip(0), torch.tensor([EOS])]) for s in seqs]
    return pad_sequence(seqs, batch_first=True), pad_sequence(targets, batch_first=True)


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM, padding_idx=PAD)
        self.encoder = nn.GRU(DIM, DIM, batch_first=True)
        self.cell = nn.GRUCell(DIM, DIM)
        self.out = nn.Linear(2 * DIM, VOCAB)

    def encode(self, src):
        mask = src != PAD
        packed = pack_padded_sequence(self.embed(src), mask.sum(1), batch_first=True, enforce_sorted=False)
        memory, h = self.encoder(packed)
        return pad_packed_sequence(memory, batch_first=True)[0], mask, h[0]

    def decode_step(self, token, h, memory, mask):
        h = self.cell(self.embed(token), h)
        weights = (memory @ h[:, :, None]).masked_fill(~mask[:, :, None], -1e9).softmax(1)
        return self.out(torch.cat([h, (weights * memory).sum(1)], 1)), h

    def forward(self, src, tgt):
        memory, mask, h = self.encode(src)
        outputs = []
        for token in tgt.unbind(1):
            logits, h = self.decode_step(token, h, memory, mask)
            outputs.append(logits)
        return torch.stack(outputs, 2)

    @torch.no_grad()
    def beam_search(self, src, width=3):
        memory, mask, h = self.encode(src)
        beams = [(0.0, [BOS], h)]
        for _ in range(src.size(1) + 2):
            candidates = [b for b in beams if b[1][-1] == EOS]
            for score, tokens, h in beams:
                if tokens[-1] != EOS:
                    logits, h = self.decode_step(torch.tensor(tokens[-1:]), h, memory, mask)
                    top = logits[0].log_softmax(0).topk(width)
                    for lp, token in zip(top.values.tolist(), top.indices.tolist()):
                        candidates.append((score + lp, tokens + [token], h))
            beams = sorted(candidates, key=lambda b: -b[0])[:width]
        return beams[0][1]


def main():
    random.seed(0)
    model, dev = Seq2Seq(), [make_batch(1) for _ in range(10)]
    opt = torch.optim.Adam(model.parameters(), lr=3e-3)
    sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: min((s + 1) / 50, (50 / (s + 1)) ** 0.5))
    for step in range(1, STEPS + 1):
        src, tgt = make_batch(16)
        loss = F.cross_entropy(model(src, tgt[:, :-1]), tgt[:, 1:], ignore_index=PAD, label_smoothing=0.05)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        sched.step()
        opt.zero_grad()
        if step % 60 == 0:
            model.eval()
            exact = sum(model.beam_search(s) == t[0].tolist() for s, t in dev)
            model.train()
            print(f"step {step} loss {loss.item():.3f} exact {exact}/{len(dev)}", file=sys.stderr)
    return loss.item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
