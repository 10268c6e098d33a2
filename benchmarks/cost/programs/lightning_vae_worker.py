"""Lightning VAE with a persistent DataLoader worker, CSV logging and checkpoints."""

import sys
import tempfile
import time

import lightning as L
import torch
import torch.nn as nn
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Dataset

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
EPOCHS = max(1, round(20 * SCALE))
PIXELS, LATENT = 144, 8


class Blobs(Dataset):
    def __init__(self, n):
        axis = torch.linspace(0, 1, 12)
        grid = torch.cartesian_prod(axis, axis)
        self.images = torch.exp(-30 * torch.cdist(torch.rand(n, 2), grid).square())

    def __len__(self):
        return len(self.images)

    def __getitem__(self, i):
        return self.images[i]


class VAE(L.LightningModule):
    def __init__(self, hidden=128, lr=2e-3):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(PIXELS, hidden), nn.ReLU(), nn.Linear(hidden, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, hidden), nn.ReLU(), nn.Linear(hidden, PIXELS))
        self.val_codes = []

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, 1)
        logits = self.decoder(mu + torch.randn_like(mu) * (0.5 * logvar).exp())
        recon = F.binary_cross_entropy_with_logits(logits, x, reduction="sum") / len(x)
        kl = 0.5 * (mu.square() + logvar.exp() - 1 - logvar).sum(1).mean()
        return recon, kl, mu

    def training_step(self, batch, batch_idx):
        recon, kl, _ = self(batch)
        self.log_dict({"recon": recon, "kl": kl}, on_step=True, on_epoch=True, batch_size=len(batch))
        return recon + min(1.0, (self.global_step + 1) / 200) * kl

    def validation_step(self, batch, batch_idx):
        recon, kl, mu = self(batch)
        self.val_codes.append(mu)
        self.log("val_loss", recon + kl, batch_size=len(batch))

    def on_validation_epoch_end(self):
        self.log("active_units", (torch.cat(self.val_codes).var(0) > 0.01).float().sum())
        self.val_codes.clear()

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        return [opt], [torch.optim.lr_scheduler.CosineAnnealingLR(opt, EPOCHS)]


def main():
    train = DataLoader(Blobs(6400), batch_size=64, shuffle=True, num_workers=1, persistent_workers=True)
    valid = DataLoader(Blobs(1024), batch_size=128)
    with tempfile.TemporaryDirectory() as out:
        trainer = L.Trainer(
            accelerator="cpu",
            devices=1,
            max_epochs=EPOCHS,
            gradient_clip_val=5.0,
            default_root_dir=out,
            logger=CSVLogger(out),
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[ModelCheckpoint(f"{out}/ckpt", monitor="val_loss"), LearningRateMonitor("epoch")],
        )
        trainer.fit(VAE(), train, valid)
    return trainer.callback_metrics["val_loss"].item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()
    start = time.process_time()
    torch.manual_seed(0)
    result = main()
    print(f"seconds {time.process_time() - start:.3f}", file=sys.stderr)
    print(f"{result:.6f}")
