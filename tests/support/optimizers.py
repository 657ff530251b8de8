"""A model with every kind of parameter, and training it with an optimizer that may be offloaded."""

import torch
from torch import optim

from .system import KIB

BUDGET = 768 * KIB


class Model(torch.nn.Module):
    """With parameters that are large and of odd size, small, shared, permuted, empty, frozen and seldom used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(1031, 67)
        self.convolution = torch.nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(67, 67) for _ in range(24))
        self.scale, self.empty = torch.nn.Parameter(torch.tensor(1.0)), torch.nn.Parameter(torch.ones(0))
        self.layers[3].requires_grad_(False)

    def forward(self, step):
        tokens = torch.randint(1031, (4, 16), generator=torch.Generator().manual_seed(step))
        hidden = self.convolution(self.embedding(tokens)[None])[0] * self.scale + self.empty.sum()
        for layer in self.layers[: 24 if step % 3 == 1 else 20]:
            hidden = hidden + layer(hidden).tanh() / 4
        return torch.nn.functional.cross_entropy(
            (hidden @ self.embedding.weight.T).flatten(0, 1).float(), tokens.flatten()
        )


def unwrapped(optimizer):
    return optimizer


def train(model, optimizer, steps=range(5)):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def weights_of(model):
    return [weight.detach().flatten().view(torch.uint8).numpy().tobytes() for weight in model.parameters()]


def trained(make=optim.AdamW, wrap=unwrapped, dtype=torch.float32, loop=train):
    model = Model().to(dtype)
    return loop(model, wrap(make(model.parameters())))


class WithMasters:
    """The usual way, in memory."""

    def __init__(self, make, parameters):
        self.weights = list(parameters)
        self.masters = [weight.detach().float() for weight in self.weights]
        self.optimizer = make(self.masters)

    def step(self):
        for weight, master in zip(self.weights, self.masters, strict=True):
            master.grad = None if weight.grad is None else weight.grad.float()
        self.optimizer.step()
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.detach().copy_(master)

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None
