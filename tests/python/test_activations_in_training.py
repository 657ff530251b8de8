"""The offloader with compilation, autocast, sharding and batches that vary."""

import copy
import random
import weakref

import pytest

from spillfs._base.host_memory import host_memory
from support.system import CACHE, MIB, REPOSITORY

torch = pytest.importorskip("torch", reason="spillfs.torch needs torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from spillfs.torch import Plan, Profile, _budget, make_plan  # noqa: E402
from support.training import (  # noqa: E402
    ACTIVATION,
    BUDGET,
    LAYERS,
    ROWS,
    WIDTH,
    assert_exact,
    gradients,
    kinds,
    layers,
    loss_of,
    run_on_two_ranks,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::pytest.PytestUnraisableExceptionWarning")
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.timeout(600))]


class Block(torch.nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x).tanh()


@pytest.fixture
def blocks():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(Block() for _ in range(LAYERS)))


@pytest.fixture
def compilations(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(CACHE / "inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    return torch._dynamo.utils.counters


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_compiled_blocks_keep_the_budget_and_are_not_compiled_again(offload, blocks, compilations, backend, how):
    for index, block in enumerate(blocks):
        if how == "wrapped":
            blocks[index] = torch.compile(block, backend=backend, fullgraph=True)
        else:
            block.compile(backend=backend, fullgraph=True)
    offloader = offload()
    first = gradients(blocks, train, offloader)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert first == gradients(blocks, train)
        assert_exact(blocks, offloader, steps=2)
    assert offloader.report.planned and offloader.report.read_bytes >= (LAYERS - 5) * ACTIVATION
    assert compilations["stats"]["unique_graphs"] == 2 and not compilations["graph_break"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_graph_needs_all_it_saved_but_micro_batches_wait_on_the_drive(offload, blocks, compilations, backend):
    model = torch.compile(blocks[:6], backend=backend, fullgraph=True)
    with pytest.warns(RuntimeWarning, match="compile smaller parts"):
        assert gradients(model, train, offload()) == gradients(model, train)

    def pipelined(model):
        for loss in [loss_of(model) for _ in range(4)]:
            loss.backward()

    offloader = offload(9 * ACTIVATION)
    assert_exact(model, offloader, pipelined, steps=2)
    assert offloader.profile.peak_bytes > 2 * offloader.budget
    assert compilations["stats"]["unique_graphs"] == 1 and not compilations["graph_break"]


def test_the_hooks_are_not_compiled_after_a_graph_break(offload, model, compilations):
    @torch.compile(backend="aot_eager")
    def broken(model, x):
        # Dynamo leaves this operator out of its graphs, so it saves while frames are being intercepted.
        return model[1:](model[0](x).to_sparse().to_dense())

    def step(model):
        broken(model, torch.randn(ROWS, WIDTH)).sum().backward()

    gradients(model, step)
    before = copy.deepcopy(compilations)
    assert_exact(model, offload("1G"), step)
    assert compilations["graph_break"] == before["graph_break"] != {} and compilations["frames"] == before["frames"]


def mixed_precision(width, repeats=1, rows=64, **options):
    def step(model):
        value = torch.randn(rows, width)
        with torch.autocast("cpu", **options):
            for _ in range(repeats):
                value = model(value)
        value.float().square().sum().backward()

    return step


class CastWatcher(TorchDispatchMode):
    """The most bytes of bf16 weights that were alive when another was made."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        if function is torch.ops.aten._to_copy.default and isinstance(arguments[0], torch.nn.Parameter):
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
            self.alive.add(result.untyped_storage())
        return result


def test_autocast_keeps_the_budget_with_its_cache_on(offload):
    model, offloader, step = layers(12, 1024), offload("8M"), mixed_precision(1024)
    with CastWatcher() as plain:
        step(model)
    with CastWatcher() as offloaded:
        gradients(model, step, offloader)
    assert offloaded.peak <= 8 * MIB < 22 * MIB <= plain.peak
    assert_exact(model, offloader, step, steps=2)
    assert offloader.report.planned and "cast" not in offloader.report.skipped


def test_a_cast_too_large_to_hold_is_made_again_and_reported(offload):
    model, offloader, step = layers(3, 1024), offload("1M"), mixed_precision(1024)
    assert_exact(model, offloader, step, steps=2)
    assert offloader.report.skipped["cast"] == 2 and offloader.report.uncounted_bytes["cast"] == 2 * MIB
    with offloader, torch.autocast("cpu"):
        loss = model(torch.randn(64, 1024)).sum()
    model[2].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_weight_used_twice_stays_cached_if_the_casts_fit(offload):
    offloader = offload()
    assert_exact(layers(2), offloader, mixed_precision(WIDTH, repeats=12, rows=ROWS), steps=2)
    assert offloader.report.read_bytes > 0


def test_a_weight_that_is_cast_twice_is_as_without_the_cache(offload):
    model, expected = layers(3, 1024), mixed_precision(1024, repeats=2, cache_enabled=False)
    assert gradients(model, mixed_precision(1024, repeats=2), offload("1M"))[::2] == gradients(model, expected)[::2]


def test_small_tensors_are_reported_beside_the_budget(offload, model):
    offloader = offload(min_size="1M")
    assert_exact(model, offloader, lambda model: (train(model), train(model)))
    assert offloader.report.peak_bytes == 0
    assert (LAYERS + 1) * ACTIVATION <= offloader.report.uncounted_bytes["small"] <= (2 * LAYERS + 1) * ACTIVATION


@pytest.mark.timeout(900)
@pytest.mark.parametrize("sharding", ["zero3", "fsdp2"])
def test_sharded_weights_do_not_stay_gathered(mount, sharding):
    output = run_on_two_ranks(REPOSITORY / "tests/workloads/sharded_activations.py", sharding, mount.path)
    assert output.count("the gradients are identical, and 0 gathered weights stay") == 2


def with_rows(rows):
    return lambda model: train(model, rows)


def test_batches_of_varying_length_follow_the_plan(offload, model):
    offloader, lengths = offload(), random.Random(0)
    assert_exact(model, offloader)
    # With 16 rows every tensor is below `min_size`.
    for rows in (16, 100, *(lengths.randrange(250, 700) for _ in range(10))):
        assert_exact(model, offloader, with_rows(rows))
        report, excess = offloader.report, offloader.profile.peak_bytes - 0.75 * BUDGET
        assert report.planned and "shape-changed" not in kinds(offloader)
        # Tensors go whole, and one more goes while the program holds the batch.
        assert report.written_bytes <= max(0, excess + 2 * rows * WIDTH * 4)
        assert sum(swap.nbytes for swap in report.swaps if swap.cause == "demand") <= report.read_bytes / 4


def test_a_plan_from_a_short_batch_serves_a_long_one(offload, model):
    offloader = offload()
    assert_exact(model, offloader, with_rows(16), steps=2)
    assert offloader.plan.entries == []
    assert_exact(model, offloader)
    assert offloader.report.planned and len(offloader.plan.entries) == LAYERS + 1
    assert offloader.report.swaps[0].cause == "ahead"


def test_a_size_that_recurs_gets_a_plan_of_its_own(offload, model):
    offloader = offload()
    assert_exact(model, offloader, steps=2)
    for planned_rows in (ROWS, 300):
        assert_exact(model, offloader, with_rows(300))
        assert offloader.plan.entries[0].nbytes == planned_rows * WIDTH * 4


class Switchable(torch.nn.Module):
    def __init__(self, inner, is_on):
        super().__init__()
        self.inner, self.is_on = inner, is_on

    def forward(self, x):
        return self.inner(x) if self.is_on else x


@pytest.mark.parametrize("is_on", [False, True], ids=["added", "dropped"])
def test_an_edited_plan_outlasts_other_sizes_and_operators(offload, blocks, is_on):
    blocks.insert(2, Switchable(torch.nn.Sequential(torch.nn.Sigmoid(), torch.nn.Sigmoid()), is_on))
    offloader = offload("1G")
    assert_exact(blocks, offloader)
    (entry,) = (entry for entry in offloader.plan.entries if entry.module == "Sequential.5")
    entry.swap_out, entry.swap_in, edited = entry.saved_at + 1, entry.needed_at - 2, offloader.plan
    blocks[2].is_on = not is_on

    def step(model):
        loss = loss_of(model, 300)
        offloader._swapper.finish_transfers(wait=True)
        loss.backward()

    assert_exact(blocks, offloader, step, steps=2)
    assert offloader.report.planned and offloader.plan is edited
    swaps = [(swap.direction, swap.name, swap.cause) for swap in offloader.report.swaps]
    assert swaps == [("out", "Sequential.5", "ahead"), ("in", "Sequential.5", "ahead")]


def test_a_plan_of_the_first_release_is_followed(offload, model):
    plan = Plan.load(REPOSITORY / "tests/fixtures/activations-v1-plan.json")
    profile = Profile.load(REPOSITORY / "tests/fixtures/activations-v1-profile.json")
    assert make_plan(profile, BUDGET).swapped_bytes == plan.swapped_bytes
    offloader = offload(plan=plan)
    assert_exact(model, offloader)
    assert offloader.report.planned and offloader.report.written_bytes == plan.swapped_bytes > 0
    assert_exact(model, offloader, with_rows(600))
    assert offloader.report.planned


def test_kept_modules_and_tensors_never_leave(offload, blocks):
    offloader = offload(7 * ACTIVATION)
    assert offloader.keep(blocks[1]) is blocks[1]
    blocks[4].register_forward_hook(lambda _, __, output: offloader.keep(output))
    for _ in range(3):
        assert_exact(blocks, offloader)
        swapped = {swap.name for swap in offloader.report.swaps}
        # What the first block gives, the second saves too.
        assert swapped >= {"Sequential.2", "Sequential.3", "Sequential.5"}
        assert not swapped & {"Sequential.1", "Sequential.4"}
    assert {entry.module for entry in offloader.plan.entries if entry.swap_out is None} >= {"Sequential.1"}
    with pytest.raises(TypeError, match="a tensor or a module, not str"):
        offloader.keep("Sequential.1")


@pytest.mark.parametrize(("budget", "share"), [(0.25, 0.25), ("25%", 0.25), (" 12.5 % ", 0.125), ("100%", 1)])
def test_a_budget_may_be_a_share_of_memory(offload, budget, share):
    assert offload(budget).budget == int(share * host_memory()[0])


@pytest.mark.parametrize("budget", ["101%", 1.5, -0.5, "half", float("nan"), "%"])
def test_a_bad_budget_is_named(offload, budget):
    with pytest.raises(ValueError, match="budget must"):
        offload(budget)


def test_an_automatic_budget_follows_what_is_free(offload, model, monkeypatch):
    free = [1 << 30]
    monkeypatch.setattr(_budget, "host_memory", lambda: (1 << 40, free[0]))
    offloader = offload(" Auto")
    assert_exact(model, offloader)
    assert offloader.budget == 1 << 29 and not offloader.report.swaps
    for free[0] in (2 * BUDGET, 2 * BUDGET + 1000):
        assert_exact(model, offloader)
        assert offloader.budget == BUDGET and offloader.report.planned and offloader.plan.swapped_bytes > 0


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/task", ("job/memory.max", "job/memory.current", "inactive_file")),
        *(
            (line, ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"))
            for line in ("4:memory:/unseen", "4:hugetlb,memory:/unseen")
        ),
    ],
)
def test_host_memory_is_that_of_the_control_group(scratch, line, files):
    limit, use = (scratch / "sys/fs/cgroup" / name for name in files[:2])
    contents = {limit: "1000\n", use: "700\n", limit.with_name("memory.stat"): f"anon 5\n{files[2]} 100\n"}
    contents[scratch / "sys/fs/cgroup/job/task/memory.max"] = "max\n"
    contents[scratch / "proc/self/cgroup"] = f"1:cpu:/\n{line}\n"
    contents[scratch / "proc/meminfo"] = "MemTotal: 8 kB\nMemAvailable: 4 kB\n"
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert host_memory(scratch) == (1000, 400)
