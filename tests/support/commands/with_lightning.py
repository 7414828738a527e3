"""Lightning's Trainer, with validation and checkpoints. With several devices, it starts DDP's ranks."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))

    def training_step(self, batch, _):
        self.log("loss", loss := nn.functional.cross_entropy(self.net(batch[0]), batch[1]), prog_bar=True)
        return loss

    def validation_step(self, batch, _):
        self.log("error", (self.net(batch[0]).argmax(-1) != batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


rows = DataLoader(TensorDataset(torch.randn(32, 32), torch.randint(8, (32,))), batch_size=8)
trainer = lightning.Trainer(
    devices=int(sys.argv[1]), max_epochs=2, precision="bf16-mixed", gradient_clip_val=1
)
trainer.fit(torch.compile(Classifier()), rows, rows)
