"""Hugging Face's Trainer with one added line. Under torchrun it is data-parallel.

spillfs run -- python with_trainer.py
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import spillfs.torch


def train(budget: str | None, output: str = "output", resume: str | None = None) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 256}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True))
    if budget:
        spillfs.torch.offload(model, budget=budget)  # Trainer's optimizer is offloaded when Trainer makes it.
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (64, 16))]
    arguments = TrainingArguments(
        output,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to="none",
    )
    Trainer(model, arguments, train_dataset=data).train(resume)
    return model


if __name__ == "__main__":
    print(spillfs.torch.report(train(sys.argv[1] if sys.argv[1:] else "4M")))
