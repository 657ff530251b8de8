"""The activation offloader, on real mounts."""

import contextlib
import gc
import json
import os
import sys
import threading

import pytest

import spillfs
from support.system import KIB, MIB, run

torch = pytest.importorskip("torch", reason="spillfs.torch needs torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from spillfs.torch import FormatError, Offloader, Plan, Profile, TensorProfile, _swapper, make_plan  # noqa: E402
from support.training import (  # noqa: E402
    ACTIVATION,
    BUDGET,
    LAYERS,
    ROWS,
    WIDTH,
    assert_exact,
    gradients,
    kinds,
    loss_of,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::pytest.PytestUnraisableExceptionWarning")


def push_out():
    """Saves more than the budget, so that whatever was idle before is swapped out."""
    value = torch.ones(ROWS, WIDTH, requires_grad=True)
    for _ in range(10):
        value = value.tanh()


@pytest.mark.parametrize("place", ["mount", "lazy mount", "plain directory"])
def test_steps_are_exact_and_within_budget(offload, model, mount, volume, scratch, place):
    directory = {"mount": mount, "plain directory": scratch / "new"}.get(place) or volume().start("--flush", "lazy")
    offloader = offload(directory=directory)
    for is_planned in (False, True, True):
        assert_exact(model, offloader)
        assert offloader.report.planned == is_planned
        assert offloader.report.written_bytes >= offloader.profile.peak_bytes - BUDGET > 0
    assert kinds(offloader) == set()
    assert offloader.profile.write_bandwidth > 0 and offloader.profile.read_bandwidth > 0


def test_swapped_memory_is_really_freed(offload, model):
    storages = []
    for layer in model[1::2]:
        layer.register_forward_hook(
            lambda _, __, out: storages.append(torch.multiprocessing.reductions.StorageWeakRef(out.untyped_storage()))
        )
    with offload():
        loss = loss_of(model)
        assert len(storages) == LAYERS
        assert sum(not storage.expired() for storage in storages) * ACTIVATION <= BUDGET
        loss.backward()
    assert all(storage.expired() for storage in storages)


def test_process_stays_smaller_than_its_activations(mount):
    script = """if True:
        import sys, torch, spillfs.torch
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        value = torch.ones(1 << 18, requires_grad=True)
        torch.ones(1 << 22).tanh()  # Freeing a large block has glibc put smaller ones on its heap.
        before = resident()
        with spillfs.torch.Offloader(sys.argv[1], "8M", heap_slack="8M"):
            for _ in range(160):
                value = value.tanh()
            print(resident() - before)
    """
    grown = run(sys.executable, "-c", script, mount, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert int(grown.stdout) < 80 * MIB
    assert not list(mount.path.glob("activations-*"))


@pytest.mark.parametrize("autocast", [False, True])
def test_transformer_with_dropout(offload, autocast):
    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(4)))

    def step(model):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(torch.randn(4, 64, 64)).square().sum()
        loss.backward()

    offloader = offload(2 * MIB)
    assert_exact(model, offloader, step, steps=3)
    assert offloader.report.read_bytes > 0


def test_recurrent_cell_that_changes_parts_of_a_saved_storage(offload):
    def step(cell):
        state = None
        for _ in range(8):
            state = cell(torch.randn(128, WIDTH), state)
        state[0].sum().backward()

    offloader = offload(MIB)
    assert_exact(torch.nn.LSTMCell(WIDTH, WIDTH), offloader, step, steps=2)
    assert offloader.report.read_bytes > 0


def test_profile_describes_each_module(offload, model, scratch):
    offloader = offload()
    assert_exact(model, offloader)
    profile = offloader.profile
    assert profile.peak_bytes == (LAYERS + 1) * ACTIVATION
    early, late = profile.modules()["Sequential.1"], profile.modules()["Sequential.21"]
    (tensor,) = early.tensors
    assert (tensor.shape, tensor.dtype, tensor.stage, tensor.saves) == ([ROWS, WIDTH], "float32", "forward", 2)
    assert tensor.saved_at < tensor.idle_from < tensor.idle_until == tensor.used_at[0] < tensor.freed_at
    assert early.nbytes == early.peak_bytes == ACTIVATION
    assert early.longest_lifetime_seconds > late.longest_lifetime_seconds
    assert "Sequential.21" in str(profile)
    profile.save(scratch / "profile.json")
    assert Profile.load(scratch / "profile.json") == profile
    assert make_plan(Profile.load(scratch / "profile.json"), BUDGET) == offloader.plan


def test_skips_parameters_small_tensors_and_repeats(offload):
    class Aliases(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight.detach(), x @ self.weight[:, 1:].detach(), x.sin(), x[1:].cos(), x.sum().exp()

    with offload() as offloader:
        Aliases(WIDTH, WIDTH)(torch.randn(ROWS, WIDTH, requires_grad=True))
        torch.sparse.mm(torch.eye(4).to_sparse(), torch.ones(4, 4, requires_grad=True)).sum().backward()
    assert offloader.report.skipped == {"parameter": 2, "repeat": 1, "small": 1, "unsupported": 1}
    assert [tensor.nbytes for tensor in offloader.profile.tensors] == [ACTIVATION]


def test_nothing_moves_if_everything_fits(offload, model):
    offloader = offload("1G")
    assert_exact(model, offloader, steps=2)
    assert offloader.report.written_bytes == offloader.report.read_bytes == 0


def test_tensor_that_the_program_holds_is_handed_back(offload):
    with offload():
        held = torch.randn(ROWS, WIDTH, requires_grad=True) * 2
        result = held.sin()
        push_out()
        assert result.grad_fn._saved_self.data_ptr() == held.data_ptr()


def test_tensor_being_written_is_handed_back_without_a_read(offload, model, monkeypatch):
    offloader = offload("1G")
    assert_exact(model, offloader)
    offloader.plan.entries[1].swap_out = 0
    gate = threading.Event()
    monkeypatch.setattr(_swapper, "write", lambda *arguments: gate.wait(20) and spillfs.write(*arguments))

    def step(model):
        train(model)
        gate.set()

    assert gradients(model, step, offloader) == gradients(model, train)
    assert (offloader.report.written_bytes, offloader.report.read_bytes) == (ACTIVATION, 0)


VIEWS = {
    "transposed": lambda x: x.t(),
    "offset and stride": lambda x: x[3::2, 5:],
    "expanded": lambda x: x[7].expand(9, -1),
    "overlapping": lambda x: x.as_strided((50, 50), (3, 2), 11),
    "conjugate": lambda x: x.view(torch.complex64).conj(),
    "negative": lambda x: x.view(torch.complex64).conj().imag,
    "odd size": lambda x: x.flatten()[:30001].bfloat16(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_come_back_exactly(offload, view):
    source = torch.randn(ROWS, WIDTH)
    expected = view(source)
    with offload() as offloader:
        result = torch.ones((), requires_grad=True) * view(source.clone())
        push_out()
        restored = result.grad_fn._saved_other
    assert offloader.report.read_bytes == expected.untyped_storage().nbytes()
    assert (restored.stride(), restored.storage_offset()) == (expected.stride(), expected.storage_offset())
    assert restored.dtype == expected.dtype and torch.equal(restored, expected)


def test_reused_address_is_not_a_repeat(offload):
    memory, weight, results = bytearray(ACTIVATION), torch.ones((), requires_grad=True), []
    with offload():
        for value in range(3):
            results.append(weight * torch.frombuffer(memory, dtype=torch.float32).fill_(value))
            push_out()
        assert [result.grad_fn._saved_other.unique().tolist() for result in results] == [[0], [1], [2]]


@pytest.mark.parametrize("kind", ["swapped", "small", "parameter"])
def test_change_in_place_raises(offload, kind):
    with offload() as offloader:
        leaf = torch.nn.Parameter(torch.randn(1 if kind == "small" else ROWS, WIDTH))
        saved = leaf if kind == "parameter" else leaf * 2
        loss = saved.sin().sum()
        saved.detach()[0].add_(1)
        del saved
        push_out()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert offloader.report.written_bytes > 0


def twice(model):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    loss.backward()


def double_backward(model):
    first = torch.autograd.grad(loss_of(model), list(model.parameters()), create_graph=True)
    sum(gradient.square().sum() for gradient in first).backward()


def micro_batches(model):
    for _ in range(3):
        train(model)


def pipelined(model):
    for loss in [loss_of(model) for _ in range(3)]:
        loss.backward()


def unused_graph(model):
    unused = loss_of(model)
    train(model)
    del unused


def checkpointed(model):
    hidden = checkpoint(model, model(torch.randn(ROWS, WIDTH)), use_reentrant=False)
    hidden.sum().backward()


@pytest.mark.parametrize("step", [twice, double_backward, micro_batches, pipelined, unused_graph, checkpointed])
def test_other_kinds_of_step(offload, model, step):
    offloader = offload(reuse_files=False)
    assert_exact(model, offloader, step, steps=3)
    assert offloader.report.planned and offloader.report.read_bytes > 0
    assert os.listdir(offloader.directory) == []
    if step is micro_batches:
        assert {tensor.micro_batch for tensor in offloader.profile.tensors} == {0, 1, 2}


def test_backward_after_the_block(offload, model):
    offloader = offload()

    def step(model):
        with offloader:
            loss = loss_of(model)
        loss.backward()

    for _ in range(2):
        assert gradients(model, step) == gradients(model, train)
        assert offloader.report.read_bytes > 0 and offloader.report.peak_bytes <= BUDGET
    with offloader:
        loss = loss_of(model)
    offloader.close()
    with pytest.raises(RuntimeError, match="has been closed"):
        loss.backward()


def test_exception_leaves_nothing_behind(offload, model):
    offloader = offload(reuse_files=False)
    assert_exact(model, offloader)
    plan, hook = offloader.plan, model[-1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), offloader:
        train(model)
    hook.remove()
    gc.collect()
    assert os.listdir(offloader.directory) == [] and offloader.plan is plan
    assert not torch.nn.modules.module._global_forward_hooks
    assert_exact(model, offloader)
    assert offloader.report.planned


@pytest.mark.parametrize("fault", ["full", "daemon killed"])
def test_failed_write_keeps_the_tensor(offload, model, volume, fault):
    broken = volume().start(*(["--capacity", "1M"] if fault == "full" else []))
    offloader = offload(directory=broken)
    if fault == "daemon killed":
        broken.kill()
    with pytest.warns(RuntimeWarning) as caught:
        assert gradients(model, train, offloader) == gradients(model, train)
    assert "a write failed" in str(caught[0].message)
    assert {"write-failed", "overrun"} <= kinds(offloader)


def test_lost_data_is_an_error(offload, model):
    with pytest.raises(OSError, match="the file ends before"), offload() as offloader:
        loss = loss_of(model)
        os.truncate(offloader.directory / "0", 0)
        loss.backward()
    assert "read-failed" in kinds(offloader)


def test_files_do_not_pile_up(offload, model, mount):
    offloader = Offloader(mount, BUDGET, min_size="16K")
    for rows in (ROWS, ROWS + 1, ROWS + 2):
        assert_exact(model, offloader, lambda model, rows=rows: train(model, rows))
        assert {path.stat().st_size for path in offloader.directory.iterdir()} == {rows * WIDTH * 4}
    directory = offloader.directory
    del offloader
    gc.collect()
    assert not directory.exists()


def test_ranks_share_a_directory(offload, model, mount):
    ranks = [offload(directory=mount / "shared") for _ in range(2)]

    def step(model, contexts=ranks):
        losses = []
        for context in contexts:
            with context:
                losses.append(loss_of(model))
        for loss in losses:
            loss.backward()

    assert gradients(model, step) == gradients(model, lambda model: step(model, [contextlib.nullcontext()] * 2))
    ranks[0].close()
    assert list((mount / "shared").iterdir()) == [ranks[1].directory]


@pytest.mark.parametrize("changed", [micro_batches, lambda model: loss_of(model) and train(model)])
def test_another_step_is_planned_again(offload, model, changed):
    offloader = offload()
    assert_exact(model, offloader, steps=2)
    for step in (changed, train):
        assert_exact(model, offloader, step)
        assert "shape-changed" in kinds(offloader) and not offloader.report.planned
        assert_exact(model, offloader, step)
        assert offloader.report.planned


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_edited_plan_is_followed(offload, model, scratch, encoding):
    first, path = offload("1G"), scratch / "plan.json"
    assert_exact(model, first)
    first.plan.save(path)
    assert Plan.load(path) == first.plan
    path.write_text(path.read_text().replace('"swap_out": null', '"swap_out": 0', 2), encoding, newline="\r\n")
    second = offload("1G", plan=Plan.load(path))
    assert_exact(model, second, steps=2)
    assert second.report.planned and second.report.written_bytes == 2 * ACTIVATION


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"swap_out": "soon"}, r"entries\[1\].swap_out must be a whole number"),
        ({"swap_out": -1}, r"entries\[1\].swap_out must be a whole number"),
        ({"swap_ot": 1}, r"entries\[1\] has the unknown key 'swap_ot'"),
        ({"swap_out": 10}, r"entries\[1\] \(id 1, module 'b'\): swap_out is 10"),
        ({"swap_out": 5, "swap_in": 5}, r"entries\[1\].*must come after"),
        ({"swap_in": 5}, r"entries\[1\].*no swap_out"),
        ({"id": 0}, r"entries\[1\].*appears twice"),
    ],
)
def test_bad_plan_names_the_entry(scratch, edit, message):
    entries = [{"id": 0, "module": "a", "nbytes": 1}, {"id": 1, "module": "b", "nbytes": 1} | edit]
    (scratch / "plan.json").write_text(json.dumps({"ticks": 10, "entries": entries}))
    with pytest.raises(FormatError, match=f"plan.json: .*{message}"):
        Plan.load(scratch / "plan.json")


def test_planner_reads_earlier_from_a_slower_drive():
    def plan(bandwidth):
        tensors = [
            TensorProfile(n, "", KIB, [], "", "", "", 0, n, 1, [79 - n], 80 - n, n + 1, 79 - n) for n in range(40)
        ]
        return make_plan(Profile(list(range(80)), bandwidth, bandwidth, tensors), 20 * KIB)

    fast, slow, crawling = plan(100 * KIB), plan(KIB), plan(KIB / 10)
    assert all(0 < each.expected_peak_bytes <= 20 * KIB for each in (fast, slow, crawling))
    assert fast.expected_stall_seconds == slow.expected_stall_seconds == 0 < crawling.expected_stall_seconds
    assert slow.entries[10].swap_in < fast.entries[10].swap_in < fast.entries[10].needed_at
    assert fast.entries[-1].swap_out is None and fast.swapped_bytes <= 22 * KIB


def test_budget_is_kept_against_the_plan(offload, model):
    roomy = offload("1G")
    assert_exact(model, roomy)
    tight = offload(plan=roomy.plan)
    assert_exact(model, tight)
    spilled = sum(event.nbytes for event in tight.report.events if event.kind == "over-budget")
    assert spilled == roomy.profile.peak_bytes - BUDGET


def test_impossible_budget_warns_and_stays_exact(offload, model):
    offloader = offload(0)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="over the budget of 0"):
            assert gradients(model, train, offloader) == gradients(model, train)
        assert offloader.report.peak_bytes <= 2 * ACTIVATION


def test_operator_that_runs_out_of_memory_is_retried(offload, model):
    offloader, seen = offload("1G", retry_operators=True), []

    @torch.library.custom_op("spillfs_tests::hungry", mutates_args=())
    def hungry(x: torch.Tensor) -> torch.Tensor:
        seen.append(offloader.resident_bytes)
        if offloader.resident_bytes > BUDGET:
            raise torch.OutOfMemoryError("the device is full")
        return x.clone()

    def step(model):
        loss = loss_of(model)
        loss.register_hook(hungry)
        loss.backward()

    assert gradients(model, step, offloader) == gradients(model, train)
    assert seen == [(LAYERS + 1) * ACTIVATION, 0]
    assert [(event.kind, event.nbytes) for event in offloader.report.events] == [("out-of-memory", seen[0])]


def test_out_of_memory_that_ends_the_step_spills_and_is_raised(offload, model):
    with pytest.raises(RuntimeError, match="allocate"), offload("1G") as offloader:
        loss = loss_of(model)
        torch.empty(1 << 60, dtype=torch.uint8)
    assert kinds(offloader) == {"out-of-memory"} and offloader.resident_bytes == 0
    loss.backward()


def test_out_of_memory_while_reading_back_is_retried(offload, model, monkeypatch):
    offloader, swap_in = offload(), _swapper.Swapper.swap_in

    def fail_until_relieved(store, record, cause):
        if "out-of-memory" not in kinds(offloader):
            raise torch.OutOfMemoryError("the device is full")
        swap_in(store, record, cause)

    monkeypatch.setattr(_swapper.Swapper, "swap_in", fail_until_relieved)
    assert_exact(model, offloader)
    assert "out-of-memory" in kinds(offloader)


def test_full_pool_falls_back_to_ordinary_memory(offload, model):
    offloader = offload(pool=spillfs.BufferPool(limit=0))
    assert_exact(model, offloader, steps=2)
    assert offloader.report.read_bytes > 0


def test_full_pool_costs_no_garbage_collection(offload, model, monkeypatch):
    pool, collections = spillfs.BufferPool(limit="16M"), []
    offloader, held = offload(pool=pool), pool.allocate("16M")
    monkeypatch.setattr("spillfs._memory.pool.gc.collect", lambda: collections.append(True))
    assert_exact(model, offloader, steps=2)
    assert offloader.report.read_bytes > 0 and pool.stats().allocated == len(held)
    assert not collections


def test_misuse_is_named(offload):
    with pytest.raises(ValueError, match=r"budget must be .* not 'lots'"):
        offload("lots")
    with pytest.raises(TypeError, match="expected a Plan"):
        offload(plan="plan.json")
    with offload() as offloader, pytest.raises(RuntimeError, match="already in a step"):
        offloader.__enter__()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_gradients_are_exact(offload, model):
    model, batch, offloader = model.cuda(), torch.randn(ROWS, WIDTH, device="cuda"), offload()
    expected = torch.autograd.grad(model(batch).sum(), list(model.parameters()))
    for _ in range(3):
        with offloader:
            found = torch.autograd.grad(model(batch).sum(), list(model.parameters()))
        assert all(map(torch.equal, found, expected)) and offloader.report.read_bytes > 0
