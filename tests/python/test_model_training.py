"""Training an offloaded model, against the same in plain PyTorch."""

import copy
import errno
import functools
import gc
import io
import os
import random
import signal
import threading
import time
import warnings

import pytest

import spillfs
from support.system import KIB, MIB, REPOSITORY, Child

torch = pytest.importorskip("torch", reason="spillfs.torch needs torch")
import lion_pytorch  # noqa: E402
import peft  # noqa: E402
import prodigyopt  # noqa: E402
from torch import optim  # noqa: E402

from spillfs.torch import offload, report  # noqa: E402
from spillfs.torch._model.attachment import offloading_of  # noqa: E402
from spillfs.torch._profile import TensorProfile  # noqa: E402
from support import optimizers  # noqa: E402
from support.models import fit, language_model, least_budget, loss_of, tokens, values_of  # noqa: E402
from support.training import run_on_two_ranks, run_python  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::spillfs.SlowRouteWarning", "error:the budget is exceeded")


def plain(model, optimizer):
    return model, optimizer


def outcome(wrap, loop=fit, make=optim.AdamW, model=language_model):
    model = model()
    return loop(*wrap(model, make([weight for weight in model.parameters() if weight.requires_grad])))


@pytest.mark.parametrize("spare", [0, 2 * MIB, 6 * MIB], ids=["least", "some", "most"])
@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
def test_losses_and_weights_are_identical_at_any_budget(carry, mount, spare, is_tied):
    model = functools.partial(language_model, tie_word_embeddings=is_tied)
    assert outcome(functools.partial(carry, spare=spare), model=model) == outcome(plain, model=model)
    stats = mount.stats()
    assert sum(stats["route_bytes"].values()) > MIB and stats["mount"]["written_bytes"] == 0


def test_a_budget_that_holds_everything_leaves_ordinary_tensors_and_writes_nothing(carry, mount):
    def loop(model, optimizer):
        return fit(model, optimizer), {type(weight) for weight in model.parameters()}

    assert outcome(functools.partial(carry, budget="1G"), loop) == outcome(plain, loop)
    assert sum(mount.stats()["route_bytes"].values()) == 0


@pytest.mark.parametrize("spare", [MIB, 5 * MIB // 4])
def test_each_byte_moves_no_more_often_than_it_must_and_is_read_ahead(carry, spare):
    model = language_model()
    model, optimizer = carry(model, optim.AdamW(model.parameters()), spare=spare)

    def step(number):
        loss_of(model, number).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        with spillfs.torch.Profiler() as in_step:
            optimizer.step()
        optimizer.zero_grad()
        return in_step.swaps

    step(0), step(1), step(2)
    before = report(model)
    with spillfs.torch.Profiler() as whole:
        in_step = step(3)
    after = report(model)
    for kind, reads in ("weights", 2), ("gradients", 1), ("optimizer", 1):
        assert 0 < after.traffic[kind].written_bytes - before.traffic[kind].written_bytes <= after.sizes[kind]
        assert 0 < after.traffic[kind].read_bytes - before.traffic[kind].read_bytes <= reads * after.sizes[kind]
    assert sum(swap.nbytes for swap in in_step) < sum(swap.nbytes for swap in whole.swaps) / 10
    reads = [swap.cause for swap in whole.swaps if swap.direction == "in" and swap.kind == "weight"]
    assert reads.count("ahead") > 0.9 * len(reads)
    moved = sum(swap.nbytes for swap in whole.swaps)
    assert 0.7 * moved < after.forecast[after.budget] < 1.3 * moved and min(after.forecast.values()) == 0
    assert sum(after.memory.values()) <= after.budget and "a step moves nothing" in str(after)


OPTIMIZERS = {
    "AdamW fused": functools.partial(optim.AdamW, fused=True),
    "SGD nesterov": functools.partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, foreach=True),
    "Adagrad": optim.Adagrad,
    "Adafactor": lambda weights: optim.Adafactor([weight for weight in weights if weight.numel()]),
    "Lion": lion_pytorch.Lion,
    "Prodigy": prodigyopt.Prodigy,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_other_optimizers_on_odd_parameters_in_a_plain_directory(carry, scratch, name):
    options = {"loop": optimizers.train, "make": OPTIMIZERS[name], "model": optimizers.Model}

    def wrap(model, optimizer):
        # Some of these make the model so small that it would fit.
        carry(model, directory=scratch)
        return carry(model, optimizer, spare=0)

    assert outcome(wrap, **options) == outcome(plain, **options)


def accumulating_with_a_schedule(model, optimizer):
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 10)
    for step in range(3):
        for micro_batch in range(2):
            loss_of(model, 2 * step + micro_batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=False)
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad(set_to_none=step == 1)
    return values_of(model)


def scaling(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=1000.0)
    for step in range(4):
        scaler.scale(loss_of(model, step) * (float("inf") if step == 1 else 1)).backward()
        if step == 2:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        left = model.lm_head.weight.grad.nan_to_num().sum().item()
        optimizer.zero_grad()
    return values_of(model), scaler.get_scale(), left


def autocasting(model, optimizer):
    for step in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, step) + loss_of(model, step + 5)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model)


def checkpointing(model, optimizer, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return fit(model.train(), optimizer)


def looking_between_steps(model, optimizer):
    seen, average, weight = [], copy.deepcopy(model.state_dict()), model.model.layers[1].mlp.up_proj.weight
    for step in range(3):
        loss = loss_of(model, step) + weight.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen += [weight.grad[5].tolist(), weight[7].tolist(), optimizer.state[model.lm_head.weight]["step"].item()]
        with torch.inference_mode():
            seen.append(loss_of(model, 9).item())
        for name, value in model.state_dict().items():
            average[name].lerp_(value, 0.5)
        weight.data[3] *= 2
    model.load_state_dict(average)
    return seen, fit(model, optimizer)


def holding_state(model, optimizer):
    fit(model, optimizer, [0])
    moment = optimizer.state[model.model.layers[1].mlp.up_proj.weight]["exp_avg"]
    loss_of(model, 1).backward()
    optimizer.step()
    return moment.tolist()


def taking_turns_with_another_optimizer(model, optimizer):
    other = optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    other = offload(model, other)[1] if hasattr(optimizer, "budget") else other
    for step in range(2):
        loss_of(model, step).backward()
        optimizer.step(), other.step(), other.zero_grad()
    return values_of(model)


def with_flat_gradients_and_a_list_of_betas(model, optimizer):
    weight, betas = model.lm_head.weight, [0.9, 0.99]
    flat, optimizer.param_groups[0]["betas"] = torch.zeros(weight.numel()), betas
    for step in range(3):
        model.zero_grad(), flat.zero_()
        weight.grad = flat.view_as(weight)
        loss_of(model, step).backward()
        total = flat.sum().item(), weight.grad.data_ptr() == flat.data_ptr()
        optimizer.step()
        betas[0] /= 2
    return values_of(model), total


def evaluating_first(model, optimizer):
    seen = []
    for step in range(2):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            seen.append(model.generate(tokens(0), max_new_tokens=2, do_sample=False).tolist())
    return seen, fit(model, optimizer)


@pytest.mark.parametrize(
    "loop, name",
    [
        *((loop, "AdamW") for loop in (accumulating_with_a_schedule, scaling, autocasting, checkpointing)),
        *((loop, "AdamW") for loop in (looking_between_steps, evaluating_first, holding_state)),
        (with_flat_gradients_and_a_list_of_betas, "AdamW"),
        (taking_turns_with_another_optimizer, "AdamW"),
        (functools.partial(checkpointing, reentrant=True), "AdamW"),
        (scaling, "AdamW fused"),
    ],
)
def test_training_loops(carry, loop, name):
    make = OPTIMIZERS.get(name, optim.AdamW)
    model = functools.partial(language_model, tie_word_embeddings=True)
    assert outcome(carry, loop, make, model) == outcome(plain, loop, make, model)


def test_masters(carry):
    options = {"model": lambda: language_model().bfloat16()}
    expected = outcome(plain, make=functools.partial(optimizers.WithMasters, optim.AdamW), **options)
    assert outcome(functools.partial(carry, master_weights=True), **options) == expected


def test_a_mixture_of_experts_trains(carry):
    model = functools.partial(language_model, "Mixtral", num_hidden_layers=2, num_local_experts=4)
    assert outcome(carry, model=model) == outcome(plain, model=model)


def test_a_host_budget_takes_the_place_of_the_drive(carry, mount):
    model = language_model()
    assert fit(*carry(model, optim.AdamW(model.parameters()), host_budget="64M")) == outcome(plain)
    assert not list(mount.path.glob("[wo]*/*")) and len(os.listdir(mount)) == 3
    assert outcome(functools.partial(carry, host_budget="2M")) == outcome(plain)


def test_lora_reads_the_frozen_weights_where_they_lie(carry, scratch):
    language_model().save_pretrained(scratch / "base")

    def trained(model, wrap):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "up_proj"]))
        model, optimizer = wrap(model, optim.AdamW(weight for weight in model.parameters() if weight.requires_grad))
        result = fit(model, optimizer)
        model.save_pretrained(scratch / "adapter")
        return result, (scratch / "adapter/adapter_model.safetensors").read_bytes()

    model = carry(language_model(device="meta"), checkpoint=scratch / "base", budget="1800K")
    assert trained(model, offload) == trained(language_model(), plain)
    weights = report(model).traffic["weights"]
    assert weights.read_bytes > 5 * MIB > MIB > weights.written_bytes


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)

    def forward(self, hidden):
        return hidden + self.down(torch.nn.functional.gelu(self.up(hidden)))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("how", ["method", pytest.param("function", marks=pytest.mark.long)])
def test_compiled_blocks(carry, how):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(Block() for _ in range(12)))

    def loop(model, optimizer):
        for index, block in enumerate(model):
            if how == "method":
                block.compile(backend="aot_eager", fullgraph=True)
            else:
                model[index] = torch.compile(block, fullgraph=True)
        for _ in range(3):
            model(torch.ones(8, 128, requires_grad=True)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return values_of(model)

    torch.compiler.reset()
    assert outcome(carry, loop, model=model) == outcome(plain, loop, model=model)


def test_a_run_resumes_exactly_from_what_it_saved(carry, scratch):
    model = language_model(tie_word_embeddings=True)
    model, optimizer = carry(model, optim.AdamW(model.parameters()))
    fit(model, optimizer, [0])
    loss_of(model, 1).backward()
    optimizer.step()
    optimizer.zero_grad()
    model.save_pretrained(scratch / "saved", max_shard_size="1MB")
    torch.save([model.state_dict(), optimizer.state_dict()], scratch / "both.pt")
    expected = fit(model, optimizer, range(2, 4))
    for checkpoint in (scratch / "saved", None):
        again = language_model(device="meta", tie_word_embeddings=True)
        again, optimizer = carry(again, optim.AdamW(again.parameters()), checkpoint=checkpoint)
        weights, state = torch.load(scratch / "both.pt", mmap=True)
        checkpoint or again.load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert fit(again, optimizer, range(2, 4)) == expected


def test_a_graph_from_before_a_step_is_refused_as_in_plain_pytorch(carry):
    model = language_model()
    model, optimizer = carry(model, optim.AdamW(model.parameters()))
    loss_of(model, 0).backward()
    stale = model.lm_head(torch.ones(128, requires_grad=True)).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_full_drive_raises_until_a_checkpoint_is_loaded(carry, volume):
    small, model = volume().start("--capacity", "16M"), language_model()
    weights = copy.deepcopy(model.state_dict())
    model, optimizer = carry(model, optim.AdamW(model.parameters()), directory=small)
    state = optimizer.state_dict()
    (small / "filler").write_bytes(bytes(9 * MIB))
    with pytest.raises(OSError) as failure, warnings.catch_warnings(action="ignore"):
        fit(model, optimizer)
    assert failure.value.errno == errno.ENOSPC
    (small / "filler").unlink()
    with pytest.raises(RuntimeError, match="stopped halfway"):
        values_of(model)
    model.load_state_dict(weights), optimizer.load_state_dict(state), optimizer.zero_grad()
    assert fit(model, optimizer) == outcome(plain)


def test_a_forked_child_is_refused_and_harms_nothing(carry):
    def loop(model, optimizer):
        fit(model, optimizer, [0])
        loss_of(model, 1).backward()
        optimizer.step()

        def in_child():
            torch.set_num_threads(1)
            with pytest.raises(RuntimeError, match="forked child cannot use offloaded weights"):
                model.lm_head.weight.sum()
            gc.collect()

        hasattr(optimizer, "budget") and Child(in_child).result()
        return fit(model, optimizer)

    assert outcome(carry, loop) == outcome(plain, loop)


def test_a_budget_that_is_too_small_changes_nothing_and_names_one_that_does(mount):
    model = language_model()
    optimizer = optim.AdamW(model.parameters())
    least = least_budget(model, optimizer, directory=mount)
    with pytest.raises(ValueError, match="too small to train"):
        offload(model, optimizer, budget=least - KIB, directory=mount)
    assert os.listdir(mount) == [] and fit(model, optimizer) == outcome(plain)


def test_a_later_call_may_raise_the_budget_but_lowers_it_only_without_an_optimizer(carry):
    def wrap(model, optimizer):
        carry(model, budget="1G")
        model, optimizer = offload(model, optimizer, budget="6M")
        with pytest.raises(ValueError, match="cannot be lowered once the model has an optimizer"):
            offload(model, budget="5M")
        assert offload(model, optimizer, budget="7M") == (model, optimizer) and report(model).budget == 7 * MIB
        return model, optimizer

    assert outcome(wrap) == outcome(plain)


def test_a_new_optimizer_may_come_with_a_lower_budget_or_masters_but_the_old_one_with_neither(carry):
    def wrap(model, optimizer):
        _, old = carry(model, optim.SGD(model.parameters()), budget="7M")
        with pytest.raises(ValueError, match="master_weights cannot be added once the model has an optimizer"):
            offload(model, old, master_weights=True)
        return offload(model, optimizer, budget="6M", master_weights=True)

    assert outcome(wrap) == outcome(plain)


def test_an_automatic_budget_may_be_given_again_when_less_memory_is_free(carry, monkeypatch):
    model = language_model()
    _, optimizer = carry(model, optim.AdamW(model.parameters()), budget="7M")
    monkeypatch.setattr("spillfs.torch._budget.host_memory", lambda: (64 * MIB, 12 * MIB))
    offload(model, optimizer, budget="auto")
    assert report(model).budget == 7 * MIB


def test_a_closed_optimizer_has_no_share_of_a_later_budget(carry, mount):
    model, least = language_model(), least_budget(language_model(), directory=mount.path)
    _, optimizer = carry(model, optim.AdamW(model.parameters()))
    fit(model, optimizer)
    optimizer.close()
    with pytest.raises(ValueError, match="has been closed"):
        offload(model, optimizer)
    assert least_budget(model) == least


def test_a_lower_budget_gives_back_the_larger_staging_ring(carry):
    model = carry(language_model(), spare=MIB)
    with torch.no_grad():
        expected, ring = [loss_of(model, 0) for _ in range(2)], offloading_of(model).cache.window._ring
        before = ring._pool.stats().reserved
        offload(model, budget=least_budget(model))
        assert [loss_of(model, 0) for _ in range(2)] == expected
    assert ring._pool.stats().reserved <= report(model).memory["buffers"] < before


def step_of(model, optimizer, forwards, dropped=0):
    """One backward for several forwards, each of which is followed by `dropped` whose graphs go at once."""
    loss = 0
    for _ in range(forwards):
        loss += model(torch.ones(256, 256)).mean()
        loss += sum(model(torch.ones(256, 256)).mean().item() for _ in range(dropped))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def small_stack():
    return torch.nn.Sequential(torch.nn.Linear(256, 256), *(torch.nn.Tanh() for _ in range(3)))


@pytest.mark.parametrize("dropped", [0, 1, 3])
def test_many_forwards_for_one_backward_keep_to_the_budget_after_steps_of_one(carry, dropped):
    model = small_stack()
    _, optimizer = carry(model, optim.AdamW(model.parameters()), budget="48M")
    for _ in range(4):
        step_of(model, optimizer, 1)
    assert report(model).sizes["activations"] == MIB
    step_of(model, optimizer, 64, dropped)
    assert report(model).traffic["activations"].written_bytes >= (64 - 48) * MIB
    step_of(model, optimizer, 64, dropped)
    assert 64 * MIB <= report(model).sizes["activations"] <= 66 * MIB


def test_an_ample_budget_watches_no_forward_once_it_has_measured_as_many(carry):
    def look(*_):
        are_watched.append(torch._C._autograd._top_saved_tensors_default_hooks(True) is not None)

    model, are_watched = small_stack(), []
    model[1].register_forward_hook(look)
    _, optimizer = carry(model, optim.AdamW(model.parameters()), budget="1G")
    for forwards in (1, 1, 1, 3, 3, 3):
        step_of(model, optimizer, forwards)
    are_watched.clear()
    for _ in range(5):
        model(torch.ones(256, 256)).mean().backward()
    step_of(model, optimizer, 3)
    assert are_watched == [False] * 8 and report(model).sizes["activations"] == 3 * MIB


def test_a_graph_from_before_a_lower_budget_is_refused_as_such(carry):
    model = language_model()
    carry(model, optim.AdamW(model.parameters()), budget="1G")
    loss = loss_of(model, 0)
    carry(model, optim.AdamW(model.parameters()))
    with pytest.raises(RuntimeError, match="this graph was made before the model was offloaded"):
        loss.backward()


def test_an_optimizer_that_was_offloaded_before_is_refused_as_such(carry):
    model = language_model()
    carry(model, original := optim.AdamW(model.parameters()))[1].close()
    with pytest.raises(TypeError, match="it has been offloaded before"):
        offload(model, original)


def test_forwards_without_backward_leave_no_records_behind_though_the_last_output_is_held(carry):
    def records_after(forwards):
        for _ in range(forwards):
            held[:] = [loss_of(model, 0)]
        return sum(type(each) is TensorProfile for each in gc.get_objects())

    model, held = language_model(), []
    carry(model, optim.AdamW(model.parameters()))
    few = records_after(6)
    assert 0 < records_after(24) <= few


@pytest.mark.filterwarnings("error:the optimizer's budget")
def test_the_least_budget_holds_the_state_of_a_weight_that_cannot_be_cut(carry):
    model = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3) for _ in range(8))).to(memory_format=torch.channels_last)
    model, optimizer = carry(model, optim.AdamW(model.parameters()), spare=0)
    for _ in range(2):
        model(torch.ones(1, 64, 17, 17)).sum().backward()
        optimizer.step()
    assert report(model).traffic["optimizer"].written_bytes


def test_an_optimizer_that_was_left_out_is_pointed_out_and_exact(carry):
    def wrap(model, optimizer):
        return carry(model), optimizer

    with pytest.warns(RuntimeWarning, match=r"use offload\(model, optimizer\)"):
        assert outcome(wrap) == outcome(plain)


def test_nothing_passes_through_a_pool_that_the_budget_does_not_count(carry):
    pool = spillfs.default_pool()
    pool.reset_peak()
    before = pool.stats().peak_allocated
    outcome(carry)
    assert pool.stats().peak_allocated == before


def test_files_go_with_the_model(carry, mount):
    outcome(carry)
    gc.collect()
    assert os.listdir(mount) == []


@pytest.mark.timeout(600)
def test_the_process_keeps_to_the_budget_through_training_saving_a_kill_and_resuming(mount, scratch):
    """The weights have 88 MiB, and with their gradients and state 352. One layer has 10."""
    program = REPOSITORY / "tests/workloads/model_memory.py", mount.path, "64M"
    phases = [run_python(*program, phase, cwd=scratch, check=phase == "resume") for phase in ("train", "resume")]
    killed, resumed = (dict(map(str.split, output.splitlines())) for output in phases)
    assert killed.pop("loss") == resumed.pop("loss") and os.listdir(mount) == []
    assert len(killed) == 3 and max(map(int, [*killed.values(), *resumed.values()])) < (64 + 10) * MIB, phases


@pytest.mark.timeout(600)
@pytest.mark.parametrize("budget, options", [(160, []), (220, ["checkpointing"])])
def test_the_process_keeps_to_the_budget_and_one_forward_when_sequences_grow(mount, budget, options):
    """The weights, gradients and state have 160 MiB, and in 220 they stay ordinary tensors."""
    output = run_python(REPOSITORY / "tests/workloads/model_peak.py", mount.path, f"{budget}M", *options)
    forward, training = map(int, output.split())
    assert training <= budget * MIB + forward


@pytest.mark.timeout(600)
@pytest.mark.parametrize("ranks", [1, 2])
def test_trainer_lightning_and_accelerate_and_two_ranks_against_ddp(mount, scratch, ranks):
    launch = run_python if ranks == 1 else run_on_two_ranks
    output = launch(REPOSITORY / "tests/workloads/model_trainers.py", mount.path, cwd=scratch)
    assert output.count("the weights are identical") == ranks


def test_trainer_may_be_imported_after_the_model_is_offloaded(scratch):
    program = """
import sys, torch, spillfs.torch
model = spillfs.torch.offload(torch.nn.Linear(4, 4), budget="4M", directory=sys.argv[1])
from transformers import Trainer, TrainingArguments
trainer = Trainer(model, TrainingArguments(use_cpu=True, report_to="none"))
print(isinstance(trainer.create_optimizer(), spillfs.torch.OffloadedOptimizer))
print(hasattr(Trainer._load_optimizer_and_scheduler, "__wrapped__"))
"""
    assert run_python("-c", program, scratch, cwd=scratch).split() == ["True", "True"]


def test_ctrl_c_in_a_forward_or_a_save_harms_nothing(carry):
    def loop(model, optimizer):
        interrupts, delays = 0, random.Random(0)
        for step in range(4):
            loss_of(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(25 if hasattr(optimizer, "budget") else 0):
                try:
                    timer = threading.Timer(delays.uniform(0, 0.03), os.kill, [os.getpid(), signal.SIGINT])
                    timer.start()
                    loss_of(model, 0), torch.save(model.state_dict(), io.BytesIO())
                    timer.join()
                    time.sleep(0.1)
                except KeyboardInterrupt:
                    interrupts += 1
        return values_of(model), interrupts

    weights, interrupts = outcome(carry, loop)
    assert weights == outcome(plain, loop)[0] and interrupts > 50


def test_a_model_that_is_run_by_its_parts_is_offloaded_all_the_same(carry):
    model = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList(Block() for _ in range(8))})
    model, optimizer = carry(model, optim.AdamW(model.parameters()))
    functools.reduce(lambda hidden, block: block(hidden), model.blocks, torch.ones(512, 128)).sum().backward()
    optimizer.step()
    assert all(report(model).traffic[kind].written_bytes for kind in ("gradients", "activations"))


def test_what_an_offloaded_model_cannot_be_trained_with_is_refused(carry):
    first, second = language_model(), carry(language_model())
    with pytest.raises(ValueError, match="masters only under one of torch's own"):
        carry(first, lion_pytorch.Lion(first.parameters()), master_weights=True, budget="1G")
    _, optimizer = carry(first, optim.AdamW([*first.parameters(), *second.parameters()]))
    with pytest.raises(ValueError, match="two offloaded models"):
        optimizer.step()
