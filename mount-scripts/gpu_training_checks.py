"""The checks of validate-gpu.sh that need torch. Each gives its figures, or raises."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

import torch
from gpu_checks import Skipped, require

import spillfs.deepspeed
import spillfs.torch

WIDTH, LAYERS, STEPS = 512, 8, 3


def select(number: int | None) -> torch.device:
    """None is the CPU, on which the checks themselves can be tested."""
    if number is None:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Skipped("this torch has no CUDA")
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(
        *(part for _ in range(LAYERS) for part in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()))
    )


def make_batch(device: torch.device) -> torch.Tensor:
    return torch.randn(1024, WIDTH, generator=torch.Generator().manual_seed(1)).to(device)


def tensors(directory: Path, device: torch.device) -> None:
    with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
        for written in (make_batch(device) @ make_batch(device).T, make_batch(device).bfloat16().T):
            read = torch.empty_like(written)
            spillfs.write(directory / "tensor", written)
            spillfs.read(directory / "tensor", read)
            require(torch.equal(written, read), f"a {written.dtype} tensor")
    spillfs.save({"weight": written}, directory / "named")
    require(torch.equal(spillfs.load(directory / "named", device=device)["weight"], written), "save and load")


def train(directory: Path, device: torch.device, *, is_offloaded: bool) -> list[torch.Tensor]:
    model, batch = make_model().to(device), make_batch(device)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters())
    offloader = spillfs.torch.Offloader(directory, budget="8M" if is_offloaded else "1T")
    if is_offloaded:
        optimizer = spillfs.torch.offload_optimizer(optimizer, directory, budget="8M")
    for _ in range(STEPS):
        with offloader:
            model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if is_offloaded and not offloader.report.read_bytes:
        raise ValueError("no activation was swapped")
    return list(model.parameters())


def training(directory: Path, number: int | None, _size: int) -> dict[str, str]:
    device = select(number)
    tensors(directory, device)
    with spillfs.torch.Profiler() as profiler:
        offloaded = train(directory, device, is_offloaded=True)
    require(all(map(torch.equal, offloaded, train(directory, device, is_offloaded=False))), "weights after training")
    others = [index for index in range(torch.cuda.device_count()) if index != number]
    if stray := [index for index in others if torch._C._cuda_hasPrimaryContext(index)]:
        raise ValueError(f"the process has made a context on GPU {stray[0]}")
    return {"weights": "identical", "swaps": str(len(profiler.swaps))}


def deepspeed_step(directory: Path, number: int | None, _size: int) -> dict[str, str]:
    """ZeRO-3 with parameters on the mount. The optimizer stays on the device, so nothing has to be compiled."""
    device = select(number)
    if importlib.util.find_spec("deepspeed") is None:
        raise Skipped("DeepSpeed is not installed")
    os.environ.update(RANK="0", LOCAL_RANK=str(number or 0), WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    spillfs.deepspeed.install()
    import deepspeed

    deepspeed.init_distributed("nccl" if device.type == "cuda" else "gloo", auto_mpi_discovery=False)
    swap = {"device": "nvme", "nvme_path": str(directory), "buffer_size": 2 * WIDTH**2, "buffer_count": 4 * LAYERS}
    losses = []
    for offload in ({}, {"offload_param": swap | {"max_in_cpu": 0}}):
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, **offload},
            "aio": {"use_gds": device.type == "cuda"},
        }
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = make_model()
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
        for _ in range(STEPS):
            loss = engine(make_batch(device)).square().mean()
            engine.backward(loss)
            engine.step()
        losses.append(loss.item())
    require(abs(losses[0] - losses[1]) <= 1e-5 * losses[0], f"the losses with and without offload are {losses}")
    if not any(directory.rglob("*.swp")):
        raise ValueError("no parameter was swapped")
    return {"version": deepspeed.__version__, "loss": f"{losses[1]:.6g}"}
