"""Transformers Trainer on a tiny BERT classifier: dynamic padding, evaluation, checkpoints."""

import contextlib
import random
import sys
import tempfile
import time

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
STEPS = max(5, int(800 * SCALE))
VOCAB, CLS = 64, 1


class Sentences(torch.utils.data.Dataset):
    """The label says whether most tokens come from the upper half of the vocabulary."""

    def __init__(self, n):
        self.rows = [[random.randrange(2, VOCAB) for _ in range(random.randint(5, 19))] for _ in range(n)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        row = self.rows[i]
        return {"input_ids": [CLS] + row, "labels": int(2 * sum(t > VOCAB // 2 for t in row) > len(row))}


def collate(examples):
    ids = pad_sequence([torch.tensor(e["input_ids"]) for e in examples], batch_first=True)
    labels = torch.tensor([e["labels"] for e in examples])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def compute_metrics(pred):
    return {"accuracy": float((pred.predictions.argmax(-1) == pred.label_ids).mean())}


def main():
    random.seed(0)
    config = BertConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=32,
        num_labels=2,
    )
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        args = TrainingArguments(
            output_dir=out,
            max_steps=STEPS,
            per_device_train_batch_size=8,
            per_device_eval_batch_size=32,
            learning_rate=1e-3,
            warmup_steps=STEPS // 10,
            weight_decay=0.01,
            logging_steps=100,
            eval_strategy="steps",
            eval_steps=100,
            save_steps=200,
            save_total_limit=1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            seed=0,
        )
        trainer = Trainer(
            model=BertForSequenceClassification(config),
            args=args,
            train_dataset=Sentences(2000),
            eval_dataset=Sentences(256),
            data_collator=collate,
            compute_metrics=compute_metrics,
        )
        trainer.train()
        return trainer.evaluate()["eval_loss"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
