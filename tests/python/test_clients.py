"""Unmodified libraries on the mount."""

import numpy
import pytest
import safetensors.torch
import torch

WEIGHTS = {"large": torch.randn(1500, 1001), "small": torch.randn(3).bfloat16()}


def assert_same(loaded):
    assert loaded.keys() == WEIGHTS.keys() and all(torch.equal(loaded[name], WEIGHTS[name]) for name in WEIGHTS)


@pytest.mark.parametrize("mapped", [False, True])
def test_torch_save_and_load(any_mount, mapped):
    torch.save({"longer": torch.zeros(2000, 1000)}, any_mount / "model.pt")
    torch.save(WEIGHTS, any_mount / "model.pt")
    assert_same(torch.load(any_mount.restart() / "model.pt", mmap=mapped))


def test_safetensors(any_mount):
    for weights in ({"old": torch.zeros(5)}, WEIGHTS):
        safetensors.torch.save_file(weights, any_mount / "model.safetensors")
    assert_same(safetensors.torch.load_file(any_mount.restart() / "model.safetensors"))


def test_numpy_memmap(any_mount):
    mapped = numpy.memmap(any_mount / "array", "float32", "w+", shape=(1500, 1001))
    mapped[:] = WEIGHTS["large"].numpy()
    mapped.flush()
    any_mount.kill()
    del mapped
    assert numpy.fromfile(any_mount.start() / "array", "float32").tobytes() == WEIGHTS["large"].numpy().tobytes()
