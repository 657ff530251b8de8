"""Where an offloaded model's memory, bytes and waiting went."""

from __future__ import annotations

import dataclasses
import math

from .._report import Traffic


def readable(nbytes: float) -> str:
    if 0 < nbytes < 100 << 10:
        return f"{math.ceil(nbytes / 2**10)} KiB"
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 10 << 30 else f"{nbytes / 2**20:.{nbytes < 10 << 20:d}f} MiB"


@dataclasses.dataclass(frozen=True)
class ModelReport:
    budget: int
    #: For "weights", "gradients", "optimizer" and "activations": their whole size. That of the last is 0 until a step.
    sizes: dict[str, int]
    #: The shares of the budget of the same four, and of "buffers" and "other".
    memory: dict[str, int]
    #: Of the same four, since the model was offloaded.
    traffic: dict[str, Traffic]
    #: By budget: about how many bytes a step would move, or without an optimizer a forward.
    forecast: dict[int, int]
    #: The most by which weights or activations that were in use at one time have exceeded their share.
    overrun_bytes: int

    def __str__(self) -> str:
        rows = [["", "size", "memory", "read", "written", "waited"]]
        for kind, memory in self.memory.items():
            row = [kind, "", readable(memory), "", "", ""]
            if traffic := self.traffic.get(kind):
                row[1] = readable(self.sizes[kind])
                row[3:] = (
                    readable(traffic.read_bytes),
                    readable(traffic.written_bytes),
                    f"{traffic.stall_seconds:.1f} s",
                )
            rows += [row] if memory or self.sizes.get(kind) else []
        lines = [(f"{row[0]:<12}" + "".join(f"{cell:>11}" for cell in row[1:])).rstrip() for row in rows]
        work = "a step" if self.sizes["gradients"] or self.sizes["optimizer"] else "a forward"
        for budget, moved in self.forecast.items():
            start = f"With this budget of {readable(budget)}" if budget == self.budget else f"With {readable(budget)}"
            lines.append(f"{start}, {work} moves {f'about {readable(moved)}' if moved else 'nothing'}.")
        if self.overrun_bytes:
            lines.append(f"What was in use at one time took up to {readable(self.overrun_bytes)} more.")
        return "\n".join(lines)
