"""accelerate, where the model and its optimizer are offloaded before they are prepared.

spillfs run -- python with_accelerate.py
"""

import sys

import accelerate
import torch

import spillfs.torch


def train(budget: str | None) -> torch.nn.Module:
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    network = torch.nn.Sequential(*(part for _ in range(12) for part in (torch.nn.Linear(256, 256), torch.nn.Tanh())))
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(network.parameters())
    if budget:
        network, optimizer = spillfs.torch.offload(network, optimizer, budget=budget, device=accelerator.device)
    batches = torch.utils.data.DataLoader(torch.randn(32, 256), batch_size=4)
    model, optimizer, batches = accelerator.prepare(network, optimizer, batches)
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(batch), batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state("output")
    return network


if __name__ == "__main__":
    print(spillfs.torch.report(train(sys.argv[1] if sys.argv[1:] else "4M")))
