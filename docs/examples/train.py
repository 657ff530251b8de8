"""Trains a causal language model with Hugging Face Trainer, with ZeRO-3 keeping parameters and optimizer on spillfs.

    spillfs run --deepspeed -- deepspeed train.py
    spillfs run --deepspeed -- torchrun --standalone --nproc-per-node 2 train.py

Nothing here knows of spillfs. With no arguments it trains a tiny GPT-2 on this file, and needs no network or GPU.
"""

import argparse
from pathlib import Path

import deepspeed
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--model", help="a name on the Hugging Face Hub, or a directory")
parser.add_argument("--text", type=Path, default=Path(__file__), help="the file to train on")
parser.add_argument("--config", default=str(Path(__file__).with_name("ds_config.json")))
parser.add_argument("--output", default="output", help="for the trained model; not on the scratch volume")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
parser.add_argument("--local_rank", help="the deepspeed launcher passes this")
arguments = parser.parse_args()

has_gpu = torch.cuda.is_available()
deepspeed.init_distributed(None if has_gpu else "gloo")

# These come before the model, so that ZeRO-3 offloads its parameters as they are made.
training = transformers.TrainingArguments(
    output_dir=arguments.output,
    deepspeed=arguments.config,
    max_steps=arguments.steps,
    per_device_train_batch_size=2,
    learning_rate=5e-5 if arguments.model else 3e-3,
    bf16=True,
    use_cpu=not has_gpu,
    ddp_backend=None if has_gpu else "gloo",
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)

transformers.set_seed(0)
if arguments.model:
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    tokens = transformers.AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text())["input_ids"]
else:
    tiny = transformers.GPT2Config(vocab_size=256, n_embd=384, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(tiny)
    tokens = list(arguments.text.read_bytes())

sequences = torch.tensor(tokens).unfold(0, arguments.length, arguments.length)
dataset = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
trainer = transformers.Trainer(model=model, args=training, train_dataset=dataset)
trainer.train()
# With one rank on a CPU, DeepSpeed hands out its swap buffers in place of copies of the weights.
if has_gpu or training.world_size > 1:
    trainer.save_model()
