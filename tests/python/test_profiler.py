"""The profile by operator, the log of swaps, and their timeline."""

import collections
import itertools
import json
import os

import pytest

from support.system import MIB

torch = pytest.importorskip("torch", reason="spillfs.torch needs torch")
from spillfs.torch import Profiler, offload_optimizer  # noqa: E402
from spillfs.torch._profiler.clock import DeviceClock  # noqa: E402
from support.training import ACTIVATION, ROWS, WIDTH, gradients, layers, loss_of, train  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def named(profiler, name, **fields):
    matches = (operator for operator in profiler.operators if operator.name == f"aten::{name}")
    return [operator for operator in matches if all(getattr(operator, key) == value for key, value in fields.items())]


def test_each_operator_has_its_place_in_training():
    with Profiler() as profiler:
        first, second = layers(2), torch.nn.Linear(WIDTH, 1)
        optimizer = torch.optim.AdamW([*first.parameters(), *second.parameters()])
        for _ in range(2):
            for _ in range(2):
                (loss := second(first(torch.randn(ROWS, WIDTH))).sum()).backward()
                loss.item()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
    places = [place for place, _ in itertools.groupby((it.step, it.micro_batch, it.stage) for it in profiler.operators)]
    stages = [(0, "forward"), (0, "backward"), (1, "forward"), (1, "backward"), (1, "optimizer")]
    assert places == [(0, 0, "init"), *((step, *stage) for step in range(2) for stage in stages)]

    def origins(name):
        return [(it.module, it.layer, it.model) for it in named(profiler, name, step=1, micro_batch=1)]

    assert origins("addmm") == [("Sequential.0", 0, 0), ("Sequential.2", 2, 0), ("Linear", None, 1)]
    assert origins("tanh_backward") == origins("tanh")[::-1] == [("Sequential.3", 3, 0), ("Sequential.1", 1, 0)]
    assert [(it.kind, it.shape, it.nbytes, it.dtype, it.is_output) for it in named(profiler, "addmm")[0].tensors] == [
        ("model", [WIDTH], 4 * WIDTH, "float32", False),
        ("other", [ROWS, WIDTH], ACTIVATION, "float32", False),
        ("model", [WIDTH, WIDTH], 4 * WIDTH**2, "float32", False),
        ("other", [ROWS, WIDTH], ACTIVATION, "float32", True),
    ]
    assert {tensor.kind for tensor in named(profiler, "uniform_")[0].tensors} == {"model"}
    assert [tensor.kind for tensor in named(profiler, "lerp_")[0].tensors] == ["optimizer", "model", "optimizer"]


def test_parts_of_one_storage_are_shared():
    with Profiler() as profiler:
        query, key = torch.ones(4, 8).chunk(2, dim=1)
        query * key
    assert [tensor.kind for tensor in named(profiler, "mul")[0].tensors] == ["shared", "shared", "other"]


def test_operators_shapes_and_memory_agree_with_torchs_profiler(model):
    with torch.profiler.profile(record_shapes=True, profile_memory=True, acc_events=True) as theirs:
        train(model)
    expected = gradients(model, train)
    with Profiler() as ours:
        assert gradients(model, train) == expected
    events = sorted(theirs.events(), key=lambda event: event.time_range.start)
    computing = {"aten::addmm", "aten::mm", "aten::tanh", "aten::tanh_backward"}
    assert [
        (event.name, [shape for shape in event.input_shapes if shape]) for event in events if event.name in computing
    ] == [
        (it.name, [tensor.shape for tensor in it.tensors if not tensor.is_output])
        for it in ours.operators
        if it.name in computing
    ]
    allocations = [event for event in theirs.profiler.kineto_results.events() if event.name() == "[memory]"]
    their_peak = max(
        itertools.accumulate(event.nbytes() for event in sorted(allocations, key=lambda it: it.start_ns()))
    )
    # Theirs leaves out the weights, which were there before.
    our_peak = max(it.allocated_bytes for it in ours.operators) - sum(weight.nbytes for weight in model.parameters())
    assert abs(our_peak - their_peak) < 0.01 * their_peak
    assert all(
        it.reserved_bytes > it.active_bytes == it.allocated_bytes and it.ended >= it.started for it in ours.operators
    )


def test_swaps_say_whether_memory_had_run_out(offload, model):
    with pytest.raises(RuntimeError, match="allocate"), Profiler() as profiler, offload(10 * ACTIVATION) as offloader:
        loss = loss_of(model)
        torch.empty(1 << 60, dtype=torch.uint8)
    loss.backward()
    swaps = offloader.report.swaps
    assert profiler.swaps == [swap for swap in swaps if swap.direction == "out"]
    causes = [(swap.direction, swap.out_of_memory) for swap in swaps]
    assert [cause for cause, _ in itertools.groupby(causes)] == [("out", False), ("out", True), ("in", False)]
    assert sum(swap.nbytes for swap in profiler.swaps) == offloader.report.written_bytes
    assert profiler.swaps[0].name.startswith("Sequential.") and profiler.swaps[0].ended > profiler.swaps[0].started


def test_the_timeline_has_operators_swaps_memory_and_the_daemons_trace(offload, model, mount, scratch):
    optimizer, offloader = offload_optimizer(torch.optim.AdamW(model.parameters()), mount, MIB), offload()
    with Profiler(mount) as profiler:
        for _ in range(2):
            with offloader:
                train(model)
            optimizer.step()
    optimizer.close()
    profiler.export(scratch / "timeline.json")
    events = json.loads((scratch / "timeline.json").read_text())["traceEvents"]
    slices = collections.defaultdict(list)
    for event in events:
        slices[event.get("cat")].append(event)
    assert len(slices["operator"]) == len(profiler.operators) and len(slices["swap"]) == len(profiler.swaps)
    assert {event["name"] for event in events if event["ph"] == "C"} == {
        "cpu memory",
        "activation memory",
        "optimizer memory",
    }
    assert {event["pid"] for event in events} == {os.getpid()}
    assert {tensor.kind for tensor in named(profiler, "lerp_", step=1)[0].tensors} == {"optimizer", "model"}
    # One clock: each write of the daemon's lies within a swap, give or take the error of setting the clocks.
    outs, error = [event for event in slices["swap"] if event["args"]["direction"] == "out"], 2000
    assert len(slices["write"]) > 20
    for write in slices["write"]:
        assert any(out["ts"] - error <= write["ts"] <= out["ts"] + out["dur"] + error for out in outs)
    for track in {event["tid"] for event in slices["swap"] + slices["operator"]}:
        row = [event for event in events if event["tid"] == track and event["ph"] == "X"]
        assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in itertools.pairwise(row))


def test_compiled_code_stays_compiled(model):
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with Profiler() as profiler:
        train(compiled)
    assert len(graphs) == 1 and named(profiler, "addmm")


def test_times_on_a_gpu_are_the_devices(monkeypatch):
    class LateEvent:
        """A double for CUDA's, on a device that takes five seconds from one to the next."""

        milliseconds = itertools.count(0, 5000)

        def __init__(self, enable_timing):
            self.has_passed = False

        def record(self, stream):
            self.time = next(self.milliseconds)

        def synchronize(self):
            self.has_passed = True

        def elapsed_time(self, later):
            return later.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", LateEvent)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    clock = DeviceClock(torch.device("cuda", 0))
    start, end = clock.mark(), clock.mark()
    assert not end.has_passed
    started, ended = clock.span(start, end)
    assert end.has_passed and (started - clock._origin_time, ended - started) == pytest.approx((5, 5))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_kernel_is_timed_and_not_its_launch():
    matrix = torch.ones(8192, 8192, device="cuda")
    with Profiler() as profiler:
        matrix @ matrix @ matrix
    first, second = named(profiler, "mm")
    assert first.started < first.ended <= second.started + 1e-4 and second.allocated_bytes >= 3 * matrix.nbytes


def test_misuse_is_named(scratch):
    with pytest.raises(OSError, match="not on a spillfs mount"), Profiler(scratch):
        pass
    with Profiler() as profiler, pytest.raises(RuntimeError, match="once the profiler's block has ended"):
        profiler.export(scratch / "timeline.json")
    with pytest.raises(RuntimeError, match="one block only"), profiler:
        pass


def test_a_higher_order_operator_is_one_operator():
    batch = torch.ones(4)
    with Profiler() as profiler:
        result = torch.ops.higher_order.cond(batch.sum() > 0, torch.sin, torch.cos, (batch,))
    assert torch.equal(result, batch.sin()) and "higher_order::cond" in [each.name for each in profiler.operators]
