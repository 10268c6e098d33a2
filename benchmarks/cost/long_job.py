"""A long job: a library's model, loader workers, and an evaluation and a checkpoint in each epoch."""

import os
import sys
import tempfile
import time

import psutil
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import GPT2Config, GPT2LMHeadModel

EPOCHS = int(sys.argv[1]) if len(sys.argv) > 1 else 2
VOCABULARY, BATCH = 512, 8


class Progressions(Dataset):
    def __init__(self, count):
        self.rows = torch.randint(1, VOCABULARY, (count, 3)).tolist()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        first, stride, length = self.rows[index]
        return (first + stride % 7 * torch.arange(24 + length % 40)) % VOCABULARY


def collate(rows):
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    losses = [model(**batch).loss.item() for batch in loader]
    model.train()
    return sum(losses) / len(losses)


def main(folder):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_positions=64, n_embd=128, n_layer=2, n_head=4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    train = DataLoader(Progressions(8000), BATCH, shuffle=True, collate_fn=collate, num_workers=2)
    valid = DataLoader(Progressions(800), BATCH, collate_fn=collate, num_workers=2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(train))
    history = []
    for epoch in range(EPOCHS):
        for batch in train:
            loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            history.append(loss.item())
        score = evaluate(model, valid)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, os.path.join(folder, "last.pt"))
        print(f"epoch {epoch} loss {score:.4f} resident {psutil.Process().memory_info().rss}", file=sys.stderr)
    return score


def processor_seconds():
    """With the loaders' workers."""
    return time.process_time() + sum(os.times()[2:4])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = processor_seconds()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as checkpoints:
        result = main(checkpoints)
    print(f"seconds {processor_seconds() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
