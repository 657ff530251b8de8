"""Trains a small Transformer to predict the next byte of this file, in a fifth of the memory that it needs.

    spillfs run -- python first_run.py

It needs only PyTorch, and downloads nothing.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import spillfs.torch

WIDTH, LAYERS, LENGTH = 512, 4, 64

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--budget", default="40M", help="for the weights, gradients, state and activations")
parser.add_argument("--output", default="output/first_run.safetensors", help="not on the scratch volume")
arguments = parser.parse_args()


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
model, optimizer = spillfs.torch.offload(model, adam, budget=arguments.budget)

for step in range(arguments.steps):
    batch = batches[step % (len(batches) - 1)]
    loss = nn.functional.cross_entropy(model(batch[:-1]), batch[1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.2f}", flush=True)

spillfs.save(model.state_dict(), arguments.output)
print(spillfs.torch.report(model))
print(f"The weights are in {arguments.output}.")
