"""Trainer with and without an offloaded optimizer, and resumed. usage: trainer_optimizer.py DIRECTORY"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from spillfs.torch import offload_optimizer


def trained(output, is_offloaded, resume=None):
    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "n_positions": 16, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(257, (64, 16))]
    optimizer = torch.optim.AdamW(model.parameters())
    if is_offloaded:
        optimizer = offload_optimizer(optimizer, sys.argv[1], "256K")
    arguments = TrainingArguments(
        output,
        max_steps=6,
        save_steps=3,
        warmup_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to="none",
    )
    Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train(resume)
    return [weight.tolist() for weight in model.parameters()]


assert trained("plain", False) == trained("offloaded", True)
assert trained("a", False, "offloaded/checkpoint-3") == trained("b", True, "plain/checkpoint-3")
assert trained("c", True, "offloaded/checkpoint-3") == trained("d", False, "plain/checkpoint-3")
print("the weights are identical")
