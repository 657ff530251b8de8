"""The checks of validate-gpu.sh that need torch. Each gives its figures, or raises."""

from __future__ import annotations

import importlib.util
import os
import resource
from pathlib import Path
from typing import Any, NamedTuple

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
    many = {str(index): written[index % WIDTH :: WIDTH, 0][:1] for index in range(3000)}
    spillfs.save(many, directory / "named")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[0]), limits[1]))
    loaded = spillfs.load(directory / "named", device=device)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    require(all(torch.equal(loaded[name], view) for name, view in many.items()), "3,000 views of one element")


class _ScaledOnHost(torch.autograd.Function):
    """As offloaded checkpointing does, it keeps its input on the host, with copies that do not block."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor) -> torch.Tensor:
        on_host = torch.empty_like(hidden, device="cpu", pin_memory=hidden.is_cuda)
        context.save_for_backward(on_host.copy_(hidden, non_blocking=True))
        return hidden.sin()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        if gradient.is_cuda:
            # The stream falls behind, so that the copy is still queued when its source is dropped.
            torch.cuda._sleep(10_000_000)
        return gradient * context.saved_tensors[0].to(gradient.device, non_blocking=True).cos()


def host_activations(directory: Path, device: torch.device) -> None:
    gradients = []
    for budget in ("1T", "6M", "6M"):
        hidden = start = make_batch(device).requires_grad_()
        with spillfs.torch.Offloader(directory, budget):
            for _ in range(24):
                hidden = _ScaledOnHost.apply(hidden)
            hidden.sum().backward()
        gradients.append(start.grad)
    require(all(torch.equal(gradients[0], other) for other in gradients), "gradients through tensors on the host")


class Case(NamedTuple):
    fused: bool = False
    scales: bool = False
    master_weights: bool = False
    in_backward: bool = False


CASES = [Case(), Case(fused=True), Case(fused=True, scales=True), Case(master_weights=True), Case(in_backward=True)]


def train(directory: Path, device: torch.device, case: Case, *, is_offloaded: bool) -> list[torch.Tensor]:
    """Halfway, it resets a moment, and saves and loads the state."""
    dtype = torch.bfloat16 if case.master_weights else torch.float32
    model, batch = make_model(), make_batch(device).to(dtype)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.to(dtype).parameters(), fused=case.fused)
    offloader = spillfs.torch.Offloader(directory, budget="8M" if is_offloaded else "1T")
    # Plain PyTorch has no masters, so those are compared with masters that stay in memory.
    if is_offloaded or case.master_weights:
        options = {"master_weights": case.master_weights, "in_backward": case.in_backward}
        optimizer = spillfs.torch.offload_optimizer(optimizer, directory, "8M" if is_offloaded else "1G", **options)
    model.to(device)
    scaler = torch.amp.GradScaler(device.type, enabled=case.scales)
    for step in range(STEPS):
        with offloader:
            scaler.scale(model(batch).float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step == 1:
            optimizer.state[next(model.parameters())]["exp_avg"].zero_()
            optimizer.load_state_dict(optimizer.state_dict())
    if is_offloaded and not offloader.report.read_bytes:
        raise ValueError("no activation was swapped")
    return list(model.parameters())


def whole_model(directory: Path, device: torch.device) -> None:
    """Filled from a checkpoint, trained on a side stream under autocast, saved and run. Also with host memory."""
    spillfs.save(make_model().state_dict(), directory / "checkpoint", shard_size="3M")
    results = []
    for host_budget in (None, 0, "12M"):
        model = make_model().to(device if host_budget is None else "meta")
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        if host_budget is not None:
            place: dict[str, Any] = {"directory": directory, "checkpoint": directory / "checkpoint", "device": device}
            _, optimizer = spillfs.torch.offload(model, optimizer, budget="12M", host_budget=host_budget, **place)
        scaler, batch = torch.amp.GradScaler(device.type), make_batch(device)[: 1024 if device.type == "cuda" else 4]
        torch.cuda.synchronize() if device.type == "cuda" else None
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            for _ in range(STEPS):
                with torch.autocast(device.type):
                    loss = model(batch).float().square().mean()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            spillfs.save(model.state_dict(), directory / "trained", shard_size="3M")
            results.append([model(batch).cpu(), *spillfs.load(directory / "trained").values()])
        require(all(map(torch.equal, results[0], results[-1])), f"an offloaded model with host_budget={host_budget}")


def sharded_state(directory: Path, device: torch.device) -> None:
    """Under FSDP2, neither saving nor a step may put the whole state on the GPU."""
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    for policy in (OffloadPolicy(), *([CPUOffloadPolicy()] if device.type == "cuda" else [])):
        model = fully_shard(make_model().to(device), offload_policy=policy)
        optimizer = spillfs.torch.offload_optimizer(torch.optim.AdamW(model.parameters()), directory, "8M")
        for _ in range(2):
            model(make_batch(device)[:8]).sum().backward()
            optimizer.step()
        if not all(state["exp_avg"].to_local().is_cpu for state in optimizer.state_dict()["state"].values()):
            raise ValueError("state_dict() has put the state on the GPU")
    torch.distributed.destroy_process_group()


def training(directory: Path, number: int | None, _size: int) -> dict[str, str]:
    device = select(number)
    tensors(directory, device)
    host_activations(directory, device)
    with spillfs.torch.Profiler() as profiler:
        train(directory, device, Case(), is_offloaded=True)
    for case in CASES:
        weights = (train(directory, device, case, is_offloaded=is_offloaded) for is_offloaded in (True, False))
        require(all(map(torch.equal, *weights)), f"weights after training with {case}")
    whole_model(directory, device)
    sharded_state(directory, device)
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
