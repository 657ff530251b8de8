"""Trains with fused AdamW and clipping, or generates, with or without `offload`. Prints LOSS and TIME lines.

Each line of its input is a number of steps to take, or of tokens to generate. At the end it prints its peak memory.
"""

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", help='"none" keeps everything in memory')
parser.add_argument("--budget")
parser.add_argument("--checkpoint", help="in place of random weights")
parser.add_argument("--llama", action="store_true", help="in place of the GPT-2 of zero3_nvme.py")
parser.add_argument("--dtype", default="fp32", choices=["bf16", "fp32"], help="bf16 is trained through masters")
parser.add_argument("--generate", choices=["spillfs", "accelerate", "airllm"])
parser.add_argument("--burst", action="store_true", help="update every weight in step()")
for flag in ("--width", "--layers", "--tokens"):
    parser.add_argument(flag, type=int, default=64)
arguments, _ = parser.parse_known_args()
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
import transformers
from configurations import configuration_of
from growth import memory

import spillfs.torch

torch.manual_seed(0)
dtype, is_offloaded = {"bf16": torch.bfloat16, "fp32": torch.float32}[arguments.dtype], arguments.directory != "none"
build, checkpoint = transformers.AutoModelForCausalLM, arguments.checkpoint
config = transformers.AutoConfig.from_pretrained(checkpoint) if checkpoint else configuration_of(arguments)
if arguments.generate == "accelerate":
    limits = {"device_map": "auto", "max_memory": {"cpu": int(arguments.budget)}, "offload_folder": arguments.directory}
    model = build.from_pretrained(checkpoint, dtype=dtype, **limits)
elif arguments.generate == "airllm":
    from airllm import AirLLMLlama2

    # The random checkpoint has no tokenizer.
    AirLLMLlama2.get_tokenizer = lambda *_, **__: None
    model = AirLLMLlama2(checkpoint, device="cpu", dtype=dtype)
elif checkpoint and not is_offloaded:
    model = build.from_pretrained(checkpoint, dtype=dtype)
else:
    with torch.device("meta" if is_offloaded and (checkpoint or arguments.llama) else "cpu"):
        model = build.from_config(config, dtype=dtype)
is_ours = is_offloaded and arguments.generate in (None, "spillfs")
if arguments.generate in ("spillfs", "accelerate"):
    model.eval()
before = memory("VmRSS")
tokens = torch.randint(config.vocab_size, (2, arguments.tokens), generator=torch.Generator().manual_seed(1))
optimizer = None if arguments.generate else torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
options = {"budget": arguments.budget, "directory": arguments.directory, "checkpoint": checkpoint}
if is_offloaded and optimizer:
    model, optimizer = spillfs.torch.offload(model, optimizer, master_weights=dtype != torch.float32, **options)
elif is_offloaded and arguments.generate == "spillfs":
    spillfs.torch.offload(model, **options)


def train():
    (loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if arguments.burst:
        optimizer.finish_updates()
    return f"{loss.item():.9f}"


def generate(count):
    return model.generate(tokens[:1, :1], min_new_tokens=count, max_new_tokens=count, do_sample=False).tolist()


def drive_bytes():
    """This process's own, which leaves out what a daemon moves for it."""
    return sum(map(int, re.findall(r"^(?:read|write)_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)))


def moved_bytes():
    if not is_ours:
        return drive_bytes()
    return sum(it.read_bytes + it.written_bytes for it in spillfs.torch.report(model).traffic.values())


for count in map(int, sys.stdin):
    for step in range(1 if arguments.generate else count):
        started, moved = time.time(), moved_bytes()
        print(f"LOSS {step} {generate(count) if arguments.generate else train()}", flush=True)
        print(f"TIME {step} {time.time() - started:.3f} {moved_bytes() - moved}", file=sys.stderr, flush=True)
print("MEMORY", json.dumps({"before": before, "peak": memory("VmHWM")}))
if is_ours:
    print(spillfs.torch.report(model))
