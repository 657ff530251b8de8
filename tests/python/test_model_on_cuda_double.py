"""An offloaded model whose rings and streams are the CUDA double's. Nothing here is a hardware result."""

import pytest

import spillfs
from support.system import KIB

torch = pytest.importorskip("torch", reason="spillfs.torch needs torch")

from spillfs.torch import report  # noqa: E402
from support import torch_on_double  # noqa: E402
from support.models import offloaded  # noqa: E402


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(each for _ in range(6) for each in (torch.nn.Linear(192, 192), torch.nn.Tanh())))


def train_and_run(model, optimizer):
    batch, seen = torch.linspace(-1, 1, 4 * 192).view(4, 192), []
    for _ in range(3):
        for part in batch.split(2):
            model(part).square().sum().backward()
        seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
        optimizer.zero_grad()
    # Plain weights may be read on any stream, so none of these waits for another.
    for count in range(len(model), 0, -2):
        with torch_on_double.on_stream(torch_on_double.Stream()), torch.no_grad():
            seen.append(model[:count](batch).tolist())
    return seen, [weight.tolist() for weight in model.parameters()]


def is_exact(mount):
    spillfs.save(layers().state_dict(), mount / "checkpoint")
    expected = train_and_run(plain := layers(), torch.optim.AdamW(plain.parameters()))
    torch_on_double.install()
    for spare, host_budget in ((0, 0), (1024 * KIB, "1500K")):
        model, place = layers().to("meta"), {"directory": mount, "checkpoint": mount / "checkpoint"}
        with torch_on_double.LateOperators() as operators:
            optimizer = torch.optim.AdamW(model.parameters())
            _, optimizer = offloaded(model, optimizer, spare=spare, host_budget=host_budget, **place)
            assert train_and_run(model, optimizer) == expected
            operators.check_operands()
        traffic = report(model).traffic
        assert operators.launches > 200
        assert all(traffic[kind].written_bytes for kind in ("weights", "gradients", "optimizer"))


@pytest.mark.parametrize("route", ["client", "daemon"])
def test_training_is_exact_when_operators_run_late(volume, double, route):
    double.run(is_exact, volume().start(env=double.environment()), route=route)
