"""Trains a small Transformer to predict the next byte of this file, with its optimizer's state on spillfs.

    spillfs run -- python first_run.py

It needs only PyTorch, and downloads nothing.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import nn

import spillfs.torch

WIDTH, LAYERS, LENGTH = 512, 4, 64

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--budget", default="24M", help="the memory for the optimizer's state")
parser.add_argument("--output", default="output/first_run.safetensors", help="not on the scratch volume")
arguments = parser.parse_args()
swap = os.environ.get("SPILLFS_DIR") or parser.error("SPILLFS_DIR is not set; start this with `spillfs run --`")


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 8, norm_first=True) for _ in range(LAYERS))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden, mask = self.embedding(tokens), nn.Transformer.generate_square_subsequent_mask(len(tokens))
        for layer in self.layers:
            hidden = layer(hidden, mask)
        logits: torch.Tensor = self.head(hidden)
        return logits


torch.manual_seed(0)
model, batches = Model(), torch.tensor(list(Path(__file__).read_bytes())).split(LENGTH + 1)
adam = torch.optim.AdamW(model.parameters(), lr=3e-4)
optimizer = spillfs.torch.offload_optimizer(adam, swap, arguments.budget)

for step in range(arguments.steps):
    batch = batches[step % (len(batches) - 1)]
    loss = nn.functional.cross_entropy(model(batch[:-1]), batch[1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.2f}", flush=True)

spillfs.save(model.state_dict(), arguments.output)
# AdamW keeps two numbers for each weight.
state_bytes = 2 * sum(weight.nbytes for weight in model.parameters())
print(f"The optimizer's state of {state_bytes >> 20} MiB took {optimizer.peak_bytes >> 20} MiB of memory.")
print(f"The weights are in {arguments.output}.")
