"""Every optimizer of torch and of three other packages, and every use of the state, against plain PyTorch."""

import collections
import copy
import functools
import inspect
import itertools
import os
import signal
import tempfile
import weakref

import pytest

import spillfs
from support.system import Child

torch = pytest.importorskip("torch", reason="spillfs.torch needs torch")
import lion_pytorch  # noqa: E402
import prodigyopt  # noqa: E402
import schedulefree  # noqa: E402
from torch import optim  # noqa: E402

from support.optimizers import Model, WithMasters, train, trained, weights_of  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:the optimizer's budget")


class Normalised(optim.SGD):
    """A subclass that needs all the gradients for each update, and draws random numbers."""

    def step(self):
        weights = [weight for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
        for weight in weights:
            weight.grad = (weight.grad + torch.randn_like(weight) / 1000) / norm
        super().step()


def optimizers_of(package):
    classes = (kind for _, kind in inspect.getmembers(package, inspect.isclass) if issubclass(kind, optim.Optimizer))
    return [kind for kind in classes if kind not in (optim.Optimizer, optim.LBFGS)]


KINDS = [kind for package in (optim, lion_pytorch, prodigyopt, schedulefree) for kind in optimizers_of(package)]


def outcome(kind, wrap):
    """The weights, groups and state after training, evaluating, resuming and training on."""
    torch.manual_seed(0)
    sparse = torch.nn.Embedding(300, 100, sparse=kind is optim.SparseAdam)
    layers = [torch.nn.Linear(100, 100, bias=kind is not optim.Muon) for _ in range(4)]
    model = torch.nn.Sequential(sparse, *([] if kind is optim.SparseAdam else layers))
    options = {"momentum": 0.9} if issubclass(kind, optim.SGD) else {}
    optimizer = wrap(kind(model.parameters(), **options))

    def steps(count):
        getattr(optimizer, "train", int)()
        for _ in range(count):

            def closure():
                optimizer.zero_grad()
                (loss := model(torch.randint(300, (8,))).square().mean()).backward()
                return loss

            optimizer.step(closure) if "Closure" in kind.__name__ else (closure(), optimizer.step())
        getattr(optimizer, "eval", int)()

    steps(4)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    steps(3)
    saved = optimizer.state_dict()
    return weights_of(model), saved["param_groups"], saved["state"]


@pytest.mark.parametrize("kind", [*KINDS, Normalised], ids=lambda kind: kind.__name__)
def test_each_optimizer_at_a_budget_that_fits_and_one_that_does_not(wrap, kind):
    weights, groups, state = outcome(kind, lambda optimizer: optimizer)
    for budget in ("1G", "192K"):
        ours = outcome(kind, functools.partial(wrap, budget=budget))
        assert ours[:2] == (weights, groups)
        torch.testing.assert_close(ours[2], state, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [lion_pytorch.Lion, prodigyopt.Prodigy])
def test_masters_under_another_packages_optimizer(wrap, kind):
    expected = trained(functools.partial(WithMasters, kind), dtype=torch.bfloat16)
    assert trained(kind, functools.partial(wrap, master_weights=True), torch.bfloat16) == expected


def test_another_packages_optimizer_keeps_to_the_budget_and_is_refused_in_backward(wrap):
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(100)))
    optimizer = wrap(prodigyopt.Prodigy(layers.parameters()), "1M")
    for _ in range(3):
        layers(torch.ones(64)).sum().backward()
        optimizer.step()
    assert optimizer.peak_bytes <= optimizer.budget and os.listdir(optimizer.directory)
    with pytest.raises(ValueError, match="known to update each parameter by itself, which Normalised is not"):
        wrap(Normalised(layers.parameters()), in_backward=True)


def zero_the_moments(optimizer, weights):
    for weight in weights:
        if weight in optimizer.state:
            optimizer.state[weight]["exp_avg"].zero_()
            optimizer.state[weight]["step"].zero_()


def replace_the_tensors(optimizer, weights):
    for state in optimizer.state.values():
        state["exp_avg"], state["note"] = state["exp_avg"] / 2, "kept"


def delete_some(optimizer, weights):
    for weight in weights[1::3]:
        del optimizer.state[weight]
    optimizer.state.pop(weights[2]), optimizer.state.pop(weights[2], None)
    with pytest.raises(KeyError):
        del optimizer.state[weights[2]]


def exchange_two(optimizer, weights):
    state, first, second = optimizer.state, weights[5], weights[7]
    state[first], state[second] = state[second], state[first]


def assign_a_new_mapping(optimizer, weights):
    optimizer.state = collections.defaultdict(dict, {weights[2]: optimizer.state[weights[2]]})


def keep_some_of_the_old_mapping(optimizer, weights):
    old, optimizer.state = optimizer.state, collections.defaultdict(dict)
    optimizer.state[weights[2]] = old[weights[2]]
    return lambda: old[weights[5]]["exp_avg"]


def put_the_old_mapping_back(optimizer, weights):
    old, optimizer.state = optimizer.state, collections.defaultdict(dict)
    optimizer.state = old
    return lambda: old[weights[5]]["exp_avg"].mul_(2)


def fill_a_mapping_after_assigning_it(optimizer, weights):
    kept = optimizer.state[weights[2]]
    new = optimizer.state = collections.defaultdict(dict)
    new[weights[2]] = kept
    return lambda: new[weights[5]]["exp_avg"]


def keep_the_mapping_across_a_load(optimizer, weights):
    old = optimizer.state
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return lambda: old[weights[2]]["exp_avg"]


def load_with_hooks(optimizer, weights):
    def halve(_, saved):
        state = saved["state"][2]
        state.update({key: value / 2 for key, value in state.items() if torch.is_tensor(value) and value.dim()})

    optimizer.register_load_state_dict_pre_hook(halve)
    optimizer.register_load_state_dict_post_hook(lambda loaded: loaded.state[weights[5]]["exp_avg"].zero_())
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def edit_in_inference_mode(optimizer, weights):
    with torch.inference_mode():
        for state in optimizer.state.values():
            state["exp_avg"].mul_(0.5)


def clear_and_hold_an_empty_one(optimizer, weights):
    optimizer.state.clear()
    state = optimizer.state[weights[2]]
    return lambda: state["exp_avg"]


def hold_a_view_across_steps(optimizer, weights):
    view = optimizer.state[weights[2]]["exp_avg"][5:]
    return lambda: view.mul_(3)


def hold_a_numpy_array_and_a_counter(optimizer, weights):
    array, count = optimizer.state[weights[2]]["exp_avg_sq"].numpy(), optimizer.state[weights[5]]["step"]
    return lambda: torch.tensor(array) * count


def hold_all(optimizer, weights):
    states = list(optimizer.state.values())
    return lambda: sum(state["exp_avg"].neg_().sum() for state in states[:5])


EDITS = [
    *(zero_the_moments, replace_the_tensors, delete_some, exchange_two, assign_a_new_mapping),
    *(keep_some_of_the_old_mapping, put_the_old_mapping_back, fill_a_mapping_after_assigning_it),
    *(keep_the_mapping_across_a_load, load_with_hooks, edit_in_inference_mode),
    *(clear_and_hold_an_empty_one, hold_a_view_across_steps, hold_a_numpy_array_and_a_counter, hold_all),
]


@pytest.mark.parametrize("options", [{}, {"budget": "1G"}, {"in_backward": True}], ids=str)
@pytest.mark.parametrize("edit", EDITS)
def test_edits_of_the_state_take_effect(wrap, edit, options):
    def loop(model, optimizer):
        train(model, optimizer, [1, 1])
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        held, seen = edit(optimizer, weights), []
        for step in range(3):
            train(model, optimizer, [step])
            seen.append(held and held().tolist())
        del held
        notes = [optimizer.state.get(weight, {}).get("note") for weight in weights]
        return train(model, optimizer, [1]), seen, notes, len(optimizer.state)

    assert trained(wrap=functools.partial(wrap, **options), loop=loop) == trained(loop=loop)


def test_state_that_cannot_be_used_is_refused_before_anything_changes(wrap):
    model = Model()
    optimizer = wrap(optim.AdamW(model.parameters()))
    before, weight = train(model, optimizer, [1]), model.embedding.weight
    moment, optimizer.state[weight]["exp_avg"] = optimizer.state[weight]["exp_avg"], torch.zeros(3)
    with pytest.raises(ValueError, match=r"exp_avg has the shape \[3\]"):
        train(model, optimizer, [1])
    optimizer.state[weight]["exp_avg"] = moment
    optimizer.state_dict()["state"][2]["exp_avg"].zero_()
    with pytest.raises(RuntimeError, match="changed in place, but they are a copy"):
        optimizer.step()
    optimizer.state_dict()["state"][2]["exp_avg"] = torch.zeros(3)
    with pytest.raises(RuntimeError, match="changed in place, but they are a copy"):
        optimizer.step()
    for remove in (lambda state: state.pop("step"), lambda state: state.clear()):
        remove(optimizer.state_dict()["state"][2])
        with pytest.raises(RuntimeError, match="changed in place, but they are a copy"):
            optimizer.step()
    with pytest.raises(ValueError, match="cannot share one state"):
        optimizer.state = wrap(optim.AdamW(model.parameters())).state
    assert weights_of(model) == before
    optimizer.zero_grad()
    assert train(model, optimizer, [1]) == trained(loop=functools.partial(train, steps=[1, 1]))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_what_would_be_stepped_in_another_way_is_refused(wrap):
    weight = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(ValueError, match="listed twice"):
        wrap(optim.AdamW([weight, weight]))
    optimizer = optim.AdamW([weight])
    optim.lr_scheduler.LinearLR(optimizer)
    optimizer.step = functools.wraps(optimizer.step)(lambda: None)
    with pytest.raises(TypeError, match="step has been replaced on the object itself"):
        wrap(optimizer)


def test_a_parameter_that_has_been_replaced_is_freed(wrap):
    weights = [torch.nn.Parameter(torch.ones(size)) for size in (100_000, 10, 10)]
    optimizer = wrap(optim.AdamW(weights))
    for replaced in None, 0, 1:
        if replaced is not None:
            gone, weights[replaced] = weakref.ref(weights[replaced]), torch.nn.Parameter(weights[replaced].detach())
            optimizer.state[weights[replaced]] = optimizer.state.pop(gone())
            optimizer.param_groups[0]["params"][replaced] = weights[replaced]
        sum(weight.sum() for weight in weights).backward()
        optimizer.step()
        assert replaced is None or gone() is None
    assert [state["step"] for state in optimizer.state.values()] == [3, 3, 3]


def test_an_optimizers_own_methods_work_on_the_masters(wrap):
    def averaged(dtype, wrap):
        weight = torch.nn.Parameter(torch.ones(64, dtype=dtype))
        optimizer = wrap(schedulefree.AdamWScheduleFree([weight], lr=0.1))
        for _ in range(3):
            optimizer.train()
            weight.grad = torch.ones_like(weight)
            optimizer.step()
            optimizer.zero_grad()
            optimizer.eval()
        return weight.bfloat16().tolist()

    expected = averaged(torch.float32, lambda optimizer: optimizer)
    assert averaged(torch.bfloat16, functools.partial(wrap, master_weights=True)) == expected


def test_ctrl_c_while_the_state_is_only_read_does_no_harm(wrap, monkeypatch):
    def loop(model, optimizer):
        train(model, optimizer, range(2))
        if hasattr(optimizer, "budget"):
            store = optimizer._stream.store
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(optimizer._stream, "store", lambda *given: (store(*given), interrupt_once()))
                [state["exp_avg"].sum() for state in optimizer.state.values()]
        return train(model, optimizer, range(2, 4))

    interrupt_once = functools.cache(lambda: signal.raise_signal(signal.SIGINT))
    assert trained(wrap=wrap, loop=loop) == trained(loop=loop)


def test_masters_follow_a_change_of_order_and_an_edit(wrap):
    weight = torch.nn.Parameter(torch.arange(1, 9, dtype=torch.bfloat16).view(2, 4).clone())
    optimizer, weight.grad = wrap(optim.SGD([weight], lr=0), master_weights=True), torch.ones_like(weight)
    optimizer.step()
    weight.data.copy_(weight.detach().flip(0))
    optimizer.step()
    assert weight.tolist() == [[5, 6, 7, 8], [1, 2, 3, 4]]
    optimizer.state[weight]["master_weight"].mul_(2)
    optimizer.step()
    assert weight.tolist() == [[10, 12, 14, 16], [2, 4, 6, 8]]


def test_a_forked_child_cannot_change_its_parents_training(wrap):
    def loop(model, optimizer):
        train(model, optimizer, range(2))
        snapshot, lent = optimizer.state_dict(), optimizer.state[model.embedding.weight]["exp_avg"]
        total = snapshot["state"][2]["exp_avg"].numpy().sum()

        def in_child():
            found = snapshot["state"][2]["exp_avg"].numpy().sum()
            lent.numpy()[:], snapshot["state"][2]["exp_avg"].numpy()[:] = 0, 0
            try:
                optimizer.state_dict()
            except RuntimeError as error:
                assert "call state_dict() before the fork" in str(error)
            else:
                assert type(optimizer) is optim.AdamW
            return found

        assert Child(in_child).result() == total == snapshot["state"][2]["exp_avg"].numpy().sum()
        return train(model, optimizer, range(2, 5))

    assert trained(wrap=wrap, loop=loop) == trained(loop=loop)


def test_a_forked_child_does_not_see_its_parents_later_steps(wrap):
    model = Model()
    optimizer = wrap(optim.AdamW(model.parameters()))
    train(model, optimizer, range(2))
    held = optimizer.state[model.embedding.weight]["exp_avg"].numpy()
    total, (has_stepped, say_stepped) = held.sum(), os.pipe()
    child = Child(lambda: os.read(has_stepped, 1) and held.sum())
    train(model, optimizer, range(2, 4))
    os.write(say_stepped, b"1")
    assert child.result() == total != held.sum()
    os.close(has_stepped), os.close(say_stepped)


def test_a_share_is_of_the_memory_that_the_model_has_moved_to(wrap, monkeypatch):
    optimizer = wrap(optim.AdamW(Model().parameters()), "50%")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10, 1000))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    assert optimizer.budget > 1000
    monkeypatch.setattr(torch.Tensor, "device", torch.device("cuda", 0))
    assert optimizer.budget == 500


WRITES = {
    "data": lambda tensor: tensor.data.mul_(2),
    "numpy": lambda tensor: tensor.numpy().__iadd__(1),
    "after a fork": lambda tensor: (Child(int).result(), tensor.data.add_(1)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("place", ["mount", "directory", "tmpfs"])
def test_any_write_to_a_snapshot_is_refused_and_no_read_is(wrap, mount, scratch, place, write):
    with tempfile.TemporaryDirectory(dir={"mount": mount, "directory": scratch, "tmpfs": "/dev/shm"}[place]) as swap:
        model = Model()
        optimizer = wrap(optim.AdamW(model.parameters()), directory=swap)
        train(model, optimizer, [1])
        for key, is_kept, is_lent in itertools.product(["exp_avg", "step"], [False, True], [False, True]):
            _loan = is_lent and optimizer.state[model.embedding.weight]
            snapshot = optimizer.state_dict()
            assert snapshot["state"][2][key].sum() and copy.deepcopy(snapshot)
            optimizer.step()
            snapshot = optimizer.state_dict()
            write(snapshot["state"][2][key])
            snapshot = is_kept and snapshot
            with pytest.raises(RuntimeError, match="changed in place, but they are a copy"):
                optimizer.step()
        optimizer.close()
        spillfs.disconnect()
