"""Makes DeepSpeed resume exactly when its optimizer is on NVMe.

By itself it copies the swap files back, but a new engine does not know the files of the moments. It also leaves out the
step count, the loss scale, and whatever was too small to be swapped. So this passes over the sub-groups as a step does,
and fills each from the checkpoint while it is in memory.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._memory.region import memory_of


def resume_exactly(module: Any) -> None:
    original = module.DeepSpeedEngine.load_checkpoint
    if hasattr(original, "_spillfs_original"):
        return

    @functools.wraps(original)
    def load_checkpoint(engine: Any, *given: Any, **named: Any) -> Any:
        bound = inspect.signature(original).bind(engine, *given, **named)
        bound.apply_defaults()
        return _load(engine, functools.partial(original, engine, *given, **named), bound.arguments)

    vars(load_checkpoint)["_spillfs_original"] = original
    module.DeepSpeedEngine.load_checkpoint = load_checkpoint


def _load(engine: Any, load: Callable[[], Any], options: dict[str, Any]) -> Any:
    zero, directory, tag = engine.optimizer, Path(options["load_dir"]), options["tag"]
    if options["load_module_only"] or engine.load_universal_checkpoint():
        return load()
    if tag is None and (directory / "latest").is_file():
        tag = (directory / "latest").read_text().strip()
    if getattr(zero, "swap_optimizer", False) and tag is not None and (directory / str(tag)).is_dir():
        checkpoint = _Checkpoint(engine, directory, str(tag), with_state=options["load_optimizer_states"])
        # Older releases have faults of their own in these, whose work is done below.
        engine._load_zero_checkpoint, zero.reset_swap_buffers = lambda *_, **__: True, lambda: None
        try:
            result = load()
        finally:
            del engine._load_zero_checkpoint, zero.reset_swap_buffers
        checkpoint.restore()
    else:
        result = load()
    if result[0] is not None and options["load_optimizer_states"]:
        _replay_bias_correction(getattr(zero, "optimizer", zero))
    return result


def _refusal(why: str) -> RuntimeError:
    return RuntimeError(f"spillfs: DeepSpeed cannot resume exactly from this checkpoint, since {why}")


class _Checkpoint:
    """This rank's part. Making one checks that it fits the engine, and changes nothing."""

    def __init__(self, engine: Any, directory: Path, tag: str, *, with_state: bool) -> None:
        from deepspeed import comm

        self._zero = zero = engine.optimizer
        self._with_state = with_state
        ranks = engine.loaded_checkpoint_dp_world_size = comm.get_world_size(group=zero.dp_process_group)
        if not (shards := engine._get_all_zero_checkpoints(str(directory), tag)):
            raise _refusal(f"it lacks the optimizer state of one of this run's {ranks} ranks")
        self._saved = shards[comm.get_rank(group=zero.dp_process_group)]
        if (saved_ranks := self._saved["partition_count"]) != ranks:
            raise _refusal(f"it has the optimizer state of {saved_ranks} ranks, and this run has {ranks}")
        self._files = directory / tag / "offloaded_tensors"
        rank = engine.local_rank if engine.use_node_local_storage() else engine.global_rank
        own = [path for path in self._files.glob("rank*") if re.fullmatch(f"rank0*{rank}", path.name)]
        self._files = own[0] if own else self._files
        count = len(zero.fp32_partitioned_groups_flat)
        if len(self._saved["fp32_flat_groups"]) != count:
            raise _refusal("its parameters are grouped in another way; keep the model and sub_group_size as they were")
        # torch numbers the parameters group by group.
        inner = self._saved["optimizer_state_dict"]
        numbers = [number for group in inner["param_groups"] for number in group["params"]]
        by_group = sorted(range(count), key=lambda index: zero.sub_group_to_group_id[index])
        states = {index: inner["state"].get(number, {}) for index, number in zip(by_group, numbers, strict=True)}
        self._sub_groups = [self._sources(index, states[index] if with_state else {}) for index in range(count)]

    def _sources(self, index: int, state: dict[str, Any]) -> dict[str | None, Any]:
        """For the weights, under None, and for each part of the state: its value, or the file that has it."""
        weights, size = self._saved["fp32_flat_groups"][index], self._zero.fp16_partitioned_groups_flat_numel[index]
        current = self._zero.fp32_partitioned_groups_flat[index]
        if self._with_state and (extra := self._zero.optimizer.state.get(current, {}).keys() - state.keys()):
            raise _refusal(f"it lacks the {min(extra)} that this engine has made already; load it into a new one")
        sources: dict[str | None, Any] = dict([(None, weights), *state.items()])
        for key, value in sources.items():
            if getattr(value, "shape", None) == (0,) and size:
                prefix = "" if key is None else f"{key}-"
                file = sources[key] = self._files / f"{prefix}{getattr(weights, 'ds_id', None)}.tensor.swp"
                if not file.is_file() or file.stat().st_size < size * current.element_size():
                    raise _refusal(f"{os.fspath(file)!r} is missing or too short")
            elif key is None and value.numel() != size:
                raise _refusal("its parameters have other sizes")
        return sources

    def restore(self) -> None:
        zero, timers = self._zero, set[str]()
        zero.checkpoint_event_prologue()
        if self._with_state:
            for name in ("loss_scaler", "dynamic_loss_scale", "overflow"):
                setattr(zero, name, self._saved[name])
            saved_groups = self._saved["optimizer_state_dict"]["param_groups"]
            for group, saved in zip(zero.optimizer.param_groups, saved_groups, strict=True):
                group.update({key: value for key, value in saved.items() if key != "params"})
        for index, sources in enumerate(self._sub_groups):
            zero._prepare_sub_group(index, timers)
            self._fill(zero.fp32_partitioned_groups_flat[index], sources)
            zero._reassign_or_swap_out_partitioned_parameters(index)
            zero._release_sub_group(index, timers)
        if self._with_state and hasattr(zero, "_move_state_to_backup_optimizer"):
            zero._move_state_to_backup_optimizer()
        zero.checkpoint_event_epilogue()

    def _fill(self, weights: Any, sources: dict[str | None, Any]) -> None:
        for key, source in sources.items():
            state = self._zero.optimizer.state[weights] if key is not None else {None: weights}
            if not isinstance(source, Path) and getattr(source, "shape", None) != weights.shape:
                state[key] = source
                continue
            # The swapper knows a tensor that exists by its identity, and finds a new one as after the first step.
            if key not in state:
                state[key] = weights.new_empty(weights.shape, dtype=getattr(source, "dtype", weights.dtype))
            if isinstance(source, Path):
                with source.open("rb") as file:
                    file.readinto(memory_of(state[key], writable=True).view())
            else:
                state[key].data.copy_(source.data)


def _replay_bias_correction(optimizer: Any) -> None:
    """DeepSpeed's CPU Adam multiplies its powers of beta up step by step, and rounds otherwise if it starts late."""
    steps = [state["step"] for state in getattr(optimizer, "state", {}).values() if "step" in state]
    if not hasattr(optimizer, "ds_opt_adam") or not steps:
        return
    import torch

    tensors = [torch.zeros(1, device="cpu") for _ in range(4)]
    for step in range(1, int(max(steps)) + 1):
        # Some releases work them out afresh at a step's second update, if it has one.
        for group in (optimizer.param_groups * 2)[: len(steps)]:
            settings = (0.0, *group["betas"], group["eps"], 0.0, group["bias_correction"])
            optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, *settings, *tensors)
