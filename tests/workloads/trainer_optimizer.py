"""Other packages' trainers with and without an offloaded optimizer. usage: trainer_optimizer.py DIRECTORY"""

import sys

import accelerate
import pytorch_lightning as lightning
import schedulefree
import torch
from growth import Growth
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


class Wide(torch.nn.Module):
    """Its optimizer has 192 MiB of state."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(1 << 20) for _ in range(24))

    def forward(self, labels):
        return {"loss": sum(weight.sum() for weight in self.weights)}


class Measured(Trainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        growth = Growth()
        super()._load_optimizer_and_scheduler(checkpoint)
        assert growth.peak() < 48 << 20, f"loading took {growth.peak() >> 20} MiB"


for steps, resume in (1, None), (2, "wide/checkpoint-1"):
    model, arguments = Wide(), TrainingArguments("wide", max_steps=steps, use_cpu=True, report_to="none")
    optimizer = offload_optimizer(torch.optim.AdamW(model.parameters()), sys.argv[1], "16M")
    Measured(model, arguments, train_dataset=[{"labels": 0}] * 8, optimizers=(optimizer, None)).train(resume)
assert optimizer.state[model.weights[0]]["step"] == 2


def fitted(is_offloaded):
    class Fitted(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return offload_optimizer(optimizer, sys.argv[1], "256K") if is_offloaded else optimizer

    torch.manual_seed(0)
    model, batches = Fitted(), torch.utils.data.DataLoader(torch.ones(4, 1))
    lightning.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_progress_bar=False).fit(model, batches)
    return [weight.tolist() for weight in model.parameters()]


def averaged(is_offloaded):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(200, 200))
    optimizer = schedulefree.AdamWScheduleFree(model.parameters())
    optimizer = offload_optimizer(optimizer, sys.argv[1], "2M") if is_offloaded else optimizer
    model, optimizer = accelerate.Accelerator(cpu=True).prepare(model, optimizer)
    optimizer.train()
    for _ in range(6):
        model(torch.randn(4, 200)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.eval()
    return [weight.tolist() for weight in model.parameters()]


assert fitted(True) == fitted(False) and averaged(True) == averaged(False)
print("the weights are identical")
