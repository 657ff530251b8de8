"""A small model, and comparing its gradients with and without an offloader."""

import contextlib
import os
import sys

import torch

from .system import CACHE, REPOSITORY, run

WIDTH, ROWS, LAYERS = 128, 512, 12
ACTIVATION = ROWS * WIDTH * 4
BUDGET = 5 * ACTIVATION


def layers(count=LAYERS, width=WIDTH):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(m for _ in range(count) for m in (torch.nn.Linear(width, width), torch.nn.Tanh())))


def loss_of(model, rows=ROWS):
    return model(torch.randn(rows, WIDTH)).square().sum()


def train(model, rows=ROWS):
    loss_of(model, rows).backward()


def gradients(model, step, context=None):
    model.zero_grad()
    torch.manual_seed(1)
    with context or contextlib.nullcontext():
        step(model)
    return [parameter.grad.numpy().tobytes() for parameter in model.parameters()]


def assert_exact(model, offloader, step=train, steps=1):
    expected = gradients(model, step)
    for _ in range(steps):
        assert gradients(model, step, offloader) == expected
        assert offloader.report.peak_bytes <= offloader.budget
        assert offloader.resident_bytes == 0


def kinds(offloader):
    return {event.kind for event in offloader.report.events}


def run_python(*arguments, prefix=(), **options):
    variables = {"PYTHONPATH": str(REPOSITORY / "python"), "HF_HOME": str(CACHE / "models"), "GLOO_SOCKET_IFNAME": "lo"}
    return run(*prefix, sys.executable, *arguments, env=os.environ | variables, timeout=600, **options).stdout


def run_on_two_ranks(*arguments, **options):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    return run_python(*launcher, *arguments, **options)
