"""Prints how far the process grows with an offloaded model. usage: model_memory.py DIRECTORY BUDGET PHASE

"train" ends by being killed, and "resume" goes on from what that saved.
"""

import os
import signal
import sys

import torch
from growth import Growth
from transformers import AutoModelForCausalLM, LlamaConfig

import spillfs.torch

directory, budget, phase = sys.argv[1:]


def made(width, layers, checkpoint=None):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers, "vocab_size": 8 * width}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True))
    optimizer = torch.optim.AdamW(model.parameters())
    return spillfs.torch.offload(
        model, optimizer, budget=budget if width > 64 else "1M", directory=directory, checkpoint=checkpoint
    )


def train(model, optimizer, steps):
    tokens = torch.arange(32).view(2, 16)
    for _ in range(steps):
        (loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def report(name):
    print(name, growth.peak(), flush=True)


# This loads the libraries' code.
small = made(64, 8)
train(*small, 2), small[0].save_pretrained("small")
growth = Growth()
if phase == "train":
    model, optimizer = made(512, 8)
    train(model, optimizer, 1)
    report("training")
    model.save_pretrained("saved")
    torch.save(optimizer.state_dict(), "optimizer.pt")
    spillfs.save(model.state_dict(), "shards", shard_size="64M", sync=False)
    report("saving")
else:
    model, optimizer = made(512, 8, "saved")
    optimizer.load_state_dict(torch.load("optimizer.pt", mmap=True))
    report("loading")
print("loss", train(model, optimizer, 2).hex())
report("more")
if phase == "train":
    os.kill(os.getpid(), signal.SIGKILL)
