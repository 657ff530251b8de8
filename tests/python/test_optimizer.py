"""The offloaded optimizer, against the same one in memory."""

import copy
import errno
import functools
import gc
import io
import os
import weakref

import pytest

import spillfs
from support.system import KIB, MIB, REPOSITORY

torch = pytest.importorskip("torch", reason="spillfs.torch needs torch")
from torch import optim  # noqa: E402

from spillfs.torch import offload_optimizer  # noqa: E402
from support.optimizers import BUDGET, Model, WithMasters, train, trained, unwrapped, weights_of  # noqa: E402
from support.training import run_on_two_ranks, run_python  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "AdamW fused": functools.partial(optim.AdamW, fused=True),
    "AdamW foreach amsgrad": functools.partial(optim.AdamW, foreach=True, amsgrad=True),
    "SGD momentum": functools.partial(optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.1),
    # It divides by the size of each parameter.
    "Adafactor": lambda weights: optim.Adafactor([weight for weight in weights if weight.numel()]),
    "Adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.5),
    "NAdam": optim.NAdam,
    "ASGD": optim.ASGD,
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.5, centered=True),
    "SGD": optim.SGD,
}


@pytest.mark.parametrize("in_backward", [False, True], ids=["in step", "in backward"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_are_identical_within_the_budget_and_with_no_copy(wrap, mount, monkeypatch, name, in_backward):
    monkeypatch.setenv("SPILLFS_STRICT", "1")
    model, budget = Model(), 64 * KIB if name == "Adafactor" else BUDGET
    optimizer = wrap(OPTIMIZERS[name](model.parameters()), budget, in_backward=in_backward)
    assert isinstance(optimizer, optim.Optimizer)
    assert train(model, optimizer) == trained(OPTIMIZERS[name])
    assert optimizer.peak_bytes <= budget
    assert mount.stats()["mount"]["written_bytes"] == 0
    assert (sum(mount.stats()["route_bytes"].values()) > budget) == (name != "SGD")


@pytest.mark.parametrize("name", ["AdamW", "AdamW fused", "Adafactor"])
def test_bfloat16_on_a_plain_directory(wrap, scratch, name):
    on_a_directory = functools.partial(wrap, budget="256K", directory=scratch / "new")
    assert trained(OPTIMIZERS[name], on_a_directory, torch.bfloat16) == trained(OPTIMIZERS[name], dtype=torch.bfloat16)


def test_state_that_fits_stays_in_memory_and_half_of_it_moves_half(wrap, mount):
    moved = {}
    for budget in (256 * KIB, 1536 * KIB, 1 << 30):
        model = Model()
        optimizer = wrap(optim.AdamW(model.parameters()), budget)
        train(model, optimizer, [1] * 3)
        with spillfs.torch.Profiler() as profiler:
            train(model, optimizer, [1])
        moved[budget] = sum(swap.nbytes for swap in profiler.swaps if swap.direction == "out")
        assert all(swap.cause == "ahead" for swap in profiler.swaps) and optimizer.peak_bytes <= budget
    assert moved[256 * KIB] - 400 * KIB > moved[1536 * KIB] > moved[1 << 30] == 0
    assert os.listdir(optimizer.directory) == []


def with_schedule_groups_clipping_and_accumulation(model, optimizer):
    late = optimizer.param_groups[0]["params"][-4:]
    del optimizer.param_groups[0]["params"][-4:]
    train(model, optimizer, [1])
    optimizer.add_param_group({"params": late, "lr": 0.1, "weight_decay": 0})
    schedule, calls = optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.1], 10), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    for step in range(4):
        for micro_batch in range(2):
            model(2 * step + micro_batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad(set_to_none=False)
    return weights_of(model), len(calls)


def with_a_gradient_scaler(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=1000.0)
    for step in range(5):
        scaler.scale(model(step) * (float("inf") if step == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weights_of(model), scaler.get_scale()


def with_a_closure(model, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := model(1)).backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(3)], weights_of(model)


@pytest.mark.parametrize("name", ["AdamW", "AdamW fused"])
@pytest.mark.parametrize(
    "loop", [with_schedule_groups_clipping_and_accumulation, with_a_gradient_scaler, with_a_closure]
)
def test_training_loops(wrap, loop, name):
    assert trained(OPTIMIZERS[name], wrap, loop=loop) == trained(OPTIMIZERS[name], loop=loop)


class Unusual(optim.Optimizer):
    """It counts in its groups, replaces and exchanges its tensors, and adds one late."""

    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                state["older"], state["old"] = state.get("old", weight.grad * 0), weight.grad.clone()
                if group["count"] >= 4:
                    state["norm"] = state.get("norm", 0) + weight.grad.norm().expand(3)
                weight -= (state["older"] + 2 * state["old"]) / (99 + group["count"] + sum(state.get("norm", [0])))


def test_an_optimizer_that_is_not_torchs(wrap):
    assert trained(Unusual, functools.partial(wrap, budget="1400K")) == trained(Unusual)
    assert trained(Unusual, functools.partial(wrap, budget="1G")) == trained(Unusual)
    with pytest.warns(RuntimeWarning, match="cannot be cut"):
        assert trained(Unusual, wrap) == trained(Unusual)


@pytest.mark.parametrize("in_backward", [False, True], ids=["in step", "in backward"])
@pytest.mark.parametrize("name", ["AdamW", "AdamW fused", "SGD", "Adafactor", "Adagrad"])
def test_master_weights(wrap, name, in_backward):
    expected = trained(functools.partial(WithMasters, OPTIMIZERS[name]), dtype=torch.bfloat16)
    with_masters = functools.partial(wrap, master_weights=True, in_backward=in_backward)
    assert trained(OPTIMIZERS[name], with_masters, torch.bfloat16) == expected
    assert expected != trained(OPTIMIZERS[name], dtype=torch.bfloat16)


def test_masters_follow_weights_that_the_program_sets(wrap):
    model = Model().bfloat16()
    optimizer = wrap(optim.SGD(model.parameters(), lr=1e-3), master_weights=True)
    train(model, optimizer, [0])
    before = optimizer.state[model.embedding.weight]["master_weight"].clone()
    model.embedding.weight.detach()[500] = 7
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, [0])
    before[500] = 7
    assert torch.equal(optimizer.state[model.embedding.weight]["master_weight"], before)
    assert model.embedding.weight[500].unique().tolist() == [7]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", ["AdamW", "AdamW fused", "SGD momentum", "Adafactor", "Adagrad", "NAdam"])
def test_saved_state_is_interchangeable_with_the_plain_optimizers(wrap, name):
    make, models = OPTIMIZERS[name], [Model(), Model()]
    optimizers = [make(models[0].parameters()), wrap(make(models[1].parameters()))]
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, range(2))
    plain, ours = copy.deepcopy(optimizers[0].state_dict()), optimizers[1].state_dict()
    torch.testing.assert_close(
        dict(optimizers[1].state[models[1].embedding.weight]),
        optimizers[0].state[models[0].embedding.weight],
        rtol=0,
        atol=0,
    )
    assert len(optimizers[1].state) == len(optimizers[0].state)
    weights = copy.deepcopy(models[0].state_dict())
    expected = train(models[0], optimizers[0], range(2, 5))
    assert train(models[1], optimizers[1], range(2, 5)) == expected
    assert ours["param_groups"] == plain["param_groups"]
    torch.testing.assert_close(ours["state"], plain["state"], rtol=0, atol=0)
    for model, optimizer, state in zip(models, optimizers, (through_a_file(ours), ours), strict=True):
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert train(model, optimizer, range(2, 5)) == expected
    assert optimizers[1].peak_bytes <= BUDGET


@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
def test_a_resumed_run_keeps_the_precision_of_its_masters(wrap, name):
    def resumed(model, optimizer):
        train(model, optimizer, range(2))
        state, again = through_a_file(optimizer.state_dict()), Model().bfloat16()
        optimizer = wrap(OPTIMIZERS[name](again.parameters()), "2M", master_weights=True)
        optimizer.load_state_dict(state)
        again.load_state_dict(model.state_dict())
        return train(again, optimizer, range(2, 5))

    options = (OPTIMIZERS[name], functools.partial(wrap, master_weights=True), torch.bfloat16)
    assert trained(*options, resumed) == trained(*options)


def test_an_optimizer_may_be_wrapped_late_and_then_refuses_direct_steps(wrap):
    model = Model()
    plain = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.ConstantLR(plain, 1)
    train(model, plain, range(2))
    first_tensors = [weakref.ref(state["exp_avg"]) for state in plain.state.values() if state["exp_avg"].dim()]
    optimizer = wrap(plain)
    assert first_tensors and not any(tensor() is not None for tensor in first_tensors)
    assert train(model, optimizer, range(2, 5)) == trained()
    schedule.step()
    with pytest.raises(RuntimeError, match="use the one that offload_optimizer gave"):
        plain.step()


def test_the_process_stays_within_the_budget_through_steps_saving_and_loading(mount, scratch):
    output = run_python(REPOSITORY / "tests/workloads/optimizer_memory.py", mount.path, scratch / "checkpoint")
    growth = {name: int(nbytes) for name, nbytes in map(str.split, output.splitlines())}
    # The state has 512 MiB, and the budget is 64.
    assert list(growth) == ["steps", "editing", "saving", "loading", "dcp", "lion", "foreach"]
    assert max(growth.values()) < 128 * MIB, growth


def test_backward_frees_each_gradient_and_spreads_the_writes(wrap):
    model = Model()
    optimizer = wrap(optim.AdamW(model.parameters()), "256K", in_backward=True)
    train(model, optimizer, [1])
    gradients = []
    model.layers[-1].weight.register_hook(
        lambda gradient: gradients.append(torch.multiprocessing.reductions.StorageWeakRef(gradient.untyped_storage()))
    )
    before = weights_of(model.layers[4:])
    model(1).backward()
    assert gradients[0].expired() and all(map(bytes.__ne__, before, weights_of(model.layers[4:])))
    with pytest.raises(RuntimeError, match=r"call step\(\) before"):
        optimizer.state_dict()


def test_accumulating_in_backward(wrap):
    def loop(model, optimizer):
        for step in range(3):
            with getattr(optimizer, "accumulating", torch.enable_grad)():
                model(step).backward()
            train(model, optimizer, [step + 1])
        return weights_of(model)

    assert trained(wrap=functools.partial(wrap, in_backward=True), loop=loop) == trained(loop=loop)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model, _: torch.nn.utils.clip_grad_norm_(model.parameters(), 1),
        lambda model, _: model(0).backward(),
        lambda model, optimizer: (optimizer.zero_grad(), model(0).backward()),
        lambda model, optimizer: with_a_gradient_scaler(model, optimizer),
    ],
    ids=["clipping", "accumulation", "no step", "scaler"],
)
def test_what_cannot_work_in_backward_is_refused(wrap, request, misuse):
    model = Model()
    optimizer = wrap(optim.AdamW(model.parameters(), fused=True), in_backward=True)
    if "scaler" not in request.node.name:
        model(0).backward()
    with pytest.raises(RuntimeError, match="with in_backward=True each gradient is used and freed"):
        misuse(model, optimizer)


@pytest.mark.parametrize("in_backward", [False, True], ids=["in step", "in backward"])
@pytest.mark.parametrize("fault", ["full", "lost", "daemon killed"])
def test_a_failure_raises_until_a_checkpoint_is_loaded(wrap, volume, fault, in_backward):
    broken, model = volume().start("--capacity", "8M"), Model()
    optimizer = wrap(optim.AdamW(model.parameters()), directory=broken, in_backward=in_backward)
    saved = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    if fault == "full":
        (broken / "filler").write_bytes(bytes(7 * MIB + 512 * KIB))
    else:
        train(model, optimizer, range(2))
        for path in optimizer.directory.iterdir() if fault == "lost" else ():
            os.truncate(path, 0)
        if fault == "daemon killed":
            broken.kill()
    with pytest.raises(OSError) as failure:
        train(model, optimizer, [1])
    assert failure.value.errno == {"full": errno.ENOSPC, "lost": errno.ENODATA, "daemon killed": errno.ENOTCONN}[fault]
    for use in (optimizer.step, optimizer.state_dict):
        with pytest.raises(RuntimeError, match="stopped halfway.*load both from a checkpoint"):
            use()
    if fault != "daemon killed":
        (broken / "filler").unlink(missing_ok=True)
        model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1]), optimizer.zero_grad()
        assert train(model, optimizer) == trained()


def test_sparse_gradients(wrap):
    def loop(make, wrap):
        torch.manual_seed(0)
        table = torch.nn.Embedding(1000, 32, sparse=True)
        optimizer = wrap(make(table.parameters()))
        for step in range(3):
            table(torch.tensor([1, step])).square().sum().backward()
            optimizer.step()
        return weights_of(table)

    assert loop(optim.SparseAdam, wrap) == loop(optim.SparseAdam, unwrapped)
    with pytest.raises(ValueError, match="has a sparse gradient, and is too large"):
        loop(optim.SGD, wrap)


def test_files_go_with_the_optimizer_which_then_updates_nothing(mount):
    model = Model()
    optimizer = offload_optimizer(optim.AdamW(model.parameters()), mount, BUDGET, in_backward=True)
    before, directory = train(model, optimizer), optimizer.directory
    assert os.listdir(directory)
    del optimizer
    gc.collect()
    model(0).backward()
    assert not directory.exists() and weights_of(model) == before


def test_misuse_is_named(wrap):
    weights = list(Model().parameters())
    with pytest.raises(TypeError, match="not list"):
        wrap(weights)
    with pytest.raises(ValueError, match="each parameter by itself"):
        wrap(optim.LBFGS(weights))
    with pytest.raises(ValueError, match="budget must be"):
        wrap(optim.AdamW(weights), "lots")
    optimizer = wrap(optim.AdamW(weights))
    with pytest.raises(TypeError, match="use its state_dict"):
        copy.deepcopy(optimizer)
    optimizer.close()
    with pytest.raises(RuntimeError, match="has been closed"):
        optimizer.step()


@pytest.mark.timeout(600)
def test_ddp_and_fsdp2_on_two_ranks(mount):
    output = run_on_two_ranks(REPOSITORY / "tests/workloads/distributed_optimizer.py", mount.path)
    assert output.count("all 11 runs agree") == 2


@pytest.mark.timeout(600)
def test_trainer_trains_and_resumes_as_with_the_plain_optimizer(mount, scratch):
    assert "the weights are identical" in run_python(
        REPOSITORY / "tests/workloads/trainer_optimizer.py", mount.path, cwd=scratch
    )


def test_a_change_of_memory_format_is_refused_until_the_state_is_reloaded(wrap):
    def run(wrap, reload):
        torch.manual_seed(0)
        layer = torch.nn.Conv2d(32, 32, 3)
        optimizer = wrap(optim.SGD(layer.parameters(), lr=1, momentum=0.5))
        for step in range(3):
            layer.weight.grad = torch.full_like(layer.weight, 0.25)
            if step == 1:
                layer.to(memory_format=torch.channels_last)
                reload(optimizer)
            optimizer.step()
        return layer.weight

    def reload(optimizer):
        with pytest.raises(ValueError, match="memory format"):
            optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())

    assert torch.equal(run(functools.partial(wrap, budget="256K"), reload), run(unwrapped, lambda _: None))


@pytest.mark.parametrize("size", [1 << 16, 1001])
def test_masters_follow_a_write_through_data(wrap, size):
    weight = torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16))
    optimizer = wrap(optim.AdamW([weight], lr=1e-5), master_weights=True)
    for step in range(3):
        weight.grad = torch.ones_like(weight)
        if step == 2:
            weight.data[5] = 0
        optimizer.step()
    assert abs(weight[5]) < 1e-4 and weight[6] == 1


def test_backward_notices_a_weight_that_a_fused_kernel_updated_too_soon(wrap):
    layers = torch.nn.Sequential(*(torch.nn.Linear(100, 100) for _ in range(4)))
    optimizer = wrap(optim.AdamW(layers.parameters(), fused=True), "256K", in_backward=True)
    hidden = torch.nn.functional.linear(layers[0](torch.ones(2, 100)), layers[3].weight.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        layers[1:](hidden).sum().backward()
    optimizer.close()


def test_a_rate_that_is_set_after_backward_is_kept(wrap):
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    groups = [{"params": part.parameters()} for part in (layers[:2], layers[2:])]
    optimizer = wrap(optim.SGD(groups, lr=0.1), "512K", in_backward=True)
    layers(torch.ones(64)).sum().backward()
    for group in optimizer.param_groups:
        group["lr"] = 0.5
    optimizer.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.5]


def test_the_wrapped_optimizer_cannot_be_saved_or_loaded_by_itself(wrap):
    model = Model()
    inner = optim.AdamW(model.parameters())
    optimizer = wrap(inner)
    train(model, optimizer, [0])
    for use in (inner.state_dict, functools.partial(inner.load_state_dict, optimizer.state_dict())):
        with pytest.raises(RuntimeError, match="use the one that offload_optimizer gave"):
            use()


def test_a_budget_of_one_point_zero_is_all_the_memory(wrap):
    assert wrap(optim.AdamW(Model().parameters()), 1.0).budget == wrap(optim.AdamW(Model().parameters()), "100%").budget
