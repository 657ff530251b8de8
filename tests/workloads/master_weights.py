"""The model of zero3_nvme.py in plain PyTorch: bf16, with fused AdamW on fp32 masters. Prints one LOSS line a step."""

import argparse
import os
import sys
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", help='"none" keeps the optimizer in memory')
parser.add_argument("--budget")
parser.add_argument("--in-backward", action="store_true")
for flag in ("--width", "--layers", "--tokens"):
    parser.add_argument(flag, type=int, required=True)
parser.set_defaults(llama=False)
arguments, _ = parser.parse_known_args()
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
from configurations import configuration_of
from transformers import AutoModelForCausalLM

from spillfs.torch import offload_optimizer

torch.manual_seed(0)
model = AutoModelForCausalLM.from_config(configuration_of(arguments), dtype=torch.bfloat16)
weights = list(model.parameters())
tokens = torch.randint(0, 1031, (2, arguments.tokens), generator=torch.Generator().manual_seed(1))

if arguments.directory == "none":
    masters = [weight.detach().float() for weight in weights]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer = torch.optim.AdamW(masters, fused=True)

    @torch.no_grad()
    def update():
        torch._foreach_copy_([master.grad for master in masters], [weight.grad for weight in weights])
        optimizer.step()
        torch._foreach_copy_(weights, masters)

else:
    options = {"master_weights": True, "in_backward": arguments.in_backward}
    update = offload_optimizer(
        torch.optim.AdamW(weights, fused=True), arguments.directory, arguments.budget, **options
    ).step

for count in map(int, sys.stdin):
    for step in range(count):
        started = time.time()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        update()
        model.zero_grad()
        print(f"LOSS {step} {loss.item():.9f}", flush=True)
        print(f"TIME {step} {time.time() - started:.3f}", file=sys.stderr)
