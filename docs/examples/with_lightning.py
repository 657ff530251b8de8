"""Lightning, where the model is offloaded together with the optimizer that it is given.

spillfs run -- python with_lightning.py
"""

import sys

import pytorch_lightning as lightning
import torch

import spillfs.torch


class Autoencoder(lightning.LightningModule):
    def __init__(self, budget: str | None) -> None:
        super().__init__()
        self.budget = budget
        layers = (part for _ in range(12) for part in (torch.nn.Linear(256, 256), torch.nn.Tanh()))
        self.network = torch.nn.Sequential(*layers)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.network(batch), batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(self.parameters())
        if self.budget:
            _, optimizer = spillfs.torch.offload(self, optimizer, budget=self.budget)
        return optimizer


def train(budget: str | None) -> torch.nn.Module:
    torch.manual_seed(0)
    model, batches = Autoencoder(budget), torch.utils.data.DataLoader(torch.randn(16, 256), batch_size=4)
    trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=0.01, accelerator="cpu", default_root_dir="output")
    trainer.fit(model, batches)
    return model


if __name__ == "__main__":
    print(spillfs.torch.report(train(sys.argv[1] if sys.argv[1:] else "4M")))
