"""What `spillfs.deepspeed.install` changes in each of DeepSpeed's modules. Each change may be made twice."""

from __future__ import annotations

import copy
import functools
import os
import re
from collections.abc import Callable
from typing import Any

from . import aio
from ._deepspeed_resume import resume_exactly
from ._memory.pool import default_pool
from ._memory.shared import shared_range_holding

_VARIABLE = re.compile(r"\$SPILLFS_DIR\b|\$\{SPILLFS_DIR\}")
#: These pin memory only to move it to and from files.
_PINNING_FOR_IO = (
    "deepspeed.runtime.swap_tensor.",
    "deepspeed.nvme.",
    "deepspeed.runtime.model_checkpointing.writer_factory",
)


def patch_for(module_name: str) -> Callable[[Any], None] | None:
    if module_name.startswith(_PINNING_FOR_IO):
        return _pin_in_the_pool
    return {
        "deepspeed": _replace_builders,
        "deepspeed.io.fast_file_writer": _stage_in_the_pool,
        "deepspeed.runtime.engine": resume_exactly,
        "deepspeed.runtime.zero.config": _expand_nvme_paths,
    }.get(module_name)


def _replace_builders(_: Any) -> None:
    from deepspeed.ops import op_builder

    for name, operation in (("AsyncIOBuilder", "async_io"), ("GDSBuilder", "gds")):
        builder: Any = getattr(op_builder, name, None)
        # An accelerator that lacks one has a placeholder, which other operations share.
        if getattr(builder, "NAME", None) == operation:
            builder.load = lambda *_, **__: aio
            builder.is_compatible = lambda *_, **__: True


class _PinningInThePool:
    """The accelerator, except that pinned memory is the pool's. Before 0.19.4 every swap buffer comes from here."""

    def __getattr__(self, name: str) -> Any:
        from deepspeed.accelerator import get_accelerator

        return getattr(get_accelerator(), name)

    def pin_memory(self, tensor: Any, *_: object, make_copy: bool = True, **__: object) -> Any:
        pinned = default_pool().tensor(tensor.shape, tensor.dtype)
        return pinned.copy_(tensor) if make_copy else pinned

    def is_pinned(self, tensor: Any) -> bool:
        return bool(tensor.is_cpu and shared_range_holding(tensor.data_ptr(), tensor.nbytes))


class _Builder:
    def load(self, *_: object, **__: object) -> object:
        return aio


def _pin_in_the_pool(module: Any) -> None:
    # Older releases have only a placeholder for it without a GPU.
    if getattr(getattr(module, "AsyncIOBuilder", None), "NAME", "async_io") != "async_io":
        module.AsyncIOBuilder = _Builder
    if hasattr(module, "get_accelerator"):
        module.get_accelerator = _PinningInThePool


def _wrap_constructor(kind: Any, wrapper: Callable[..., None]) -> None:
    """`wrapper` gets the instance, the constructor that DeepSpeed had, and the arguments."""
    if "_spillfs_constructor" not in vars(kind):
        constructor = kind._spillfs_constructor = kind.__init__
        kind.__init__ = functools.wraps(constructor)(
            lambda self, *given, **named: wrapper(self, constructor, *given, **named)
        )


def _stage_in_the_pool(module: Any) -> None:
    """FastPersist copies a checkpoint through a buffer that its caller has pinned."""

    def construct(writer: object, constructor: Any, file_path: object, config: Any) -> None:
        staging = config.pinned_tensor
        if (
            isinstance(config.dnvme_handle, aio.aio_handle)
            and staging.is_cpu
            and not _PinningInThePool().is_pinned(staging)
        ):
            config = copy.copy(config)
            config.pinned_tensor = default_pool().tensor(staging.shape, staging.dtype)
        constructor(writer, file_path, config)

    _wrap_constructor(module.FastFileWriter, construct)


def _expand_nvme_paths(module: Any) -> None:
    def construct(config: object, constructor: Any, *given: object, **fields: Any) -> None:
        for name in ("offload_param", "offload_optimizer"):
            if isinstance(offload := fields.get(name), dict) and offload.get("nvme_path") is not None:
                fields[name] = {**offload, "nvme_path": _VARIABLE.sub(_directory, os.fspath(offload["nvme_path"]))}
        constructor(config, *given, **fields)

    _wrap_constructor(module.DeepSpeedZeroConfig, construct)


def _directory(_: object) -> str:
    if not (directory := os.environ.get("SPILLFS_DIR")):
        raise RuntimeError("nvme_path names $SPILLFS_DIR, which is not set; start the job with `spillfs run`")
    return directory
