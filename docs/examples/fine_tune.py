"""Fine-tunes a language model in plain PyTorch, with its activations and its optimizer's state on spillfs.

    spillfs run -- python fine_tune.py

With no arguments it downloads DistilGPT2 and trains it on this file. It needs no GPU.
"""

import argparse
import os
from pathlib import Path

import torch
import transformers

import spillfs.torch

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a directory")
parser.add_argument("--text", type=Path, default=Path(__file__), help="the file to train on")
parser.add_argument("--output", default="output/model.safetensors", help="not on the scratch volume")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--activations", default="48M", help="the memory for saved activations")
parser.add_argument("--optimizer", default="128M", help="the memory for the optimizer's state")
arguments = parser.parse_args()
swap = os.environ.get("SPILLFS_DIR") or parser.error("SPILLFS_DIR is not set; start this with `spillfs run --`")

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).to(device).train()
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
tokens = tokenizer(arguments.text.read_text())["input_ids"]
batches = torch.tensor([tokens], device=device).split(arguments.length, dim=1)

offloader = spillfs.torch.Offloader(swap, arguments.activations)
adam = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
optimizer = spillfs.torch.offload_optimizer(adam, swap, arguments.optimizer)

for step in range(arguments.steps):
    batch = batches[step % len(batches)]
    with offloader:
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(
        f"step {step}: loss {loss.item():.3f}, "
        f"activations {offloader.report.peak_bytes >> 20} of {offloader.profile.peak_bytes >> 20} MiB, "
        f"optimizer {optimizer.peak_bytes >> 20} MiB"
    )

directory = str(Path(arguments.output).parent)
model.config.save_pretrained(directory)
tokenizer.save_pretrained(directory)
spillfs.save(model.state_dict(), arguments.output)
print(f"Load the result with from_pretrained({directory!r}).")
