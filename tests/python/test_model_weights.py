"""Weights on the drive: filling a model, running it, touching its weights, and saving it."""

import array
import collections
import copy
import errno
import functools
import gc
import io
import json
import mmap
import os
import pickle
import weakref

import numpy
import pytest

import spillfs
from support.system import KIB, MIB

torch = pytest.importorskip("torch", reason="spillfs.torch needs torch")
import accelerate  # noqa: E402
import safetensors.torch  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

from spillfs.torch import offload, report  # noqa: E402
from spillfs.torch._model.report import ModelReport  # noqa: E402
from support.models import configuration, fit, language_model, least_budget, tokens, values_of  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:the budget is exceeded")


def generated(model, count=4):
    options = {"max_new_tokens": count, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.eval().generate(tokens(0, (1, 5)), **options).logits).tolist()


def is_read_in_place(model):
    return report(model).traffic["weights"].written_bytes == 0 < report(model).traffic["weights"].read_bytes


def with_empty_weights(**options):
    with accelerate.init_empty_weights():
        return AutoModelForCausalLM.from_config(configuration(**options))


@pytest.mark.parametrize("shard_size", ["1MB", "1GB"])
@pytest.mark.parametrize("way", ["meta", "init_empty_weights", "from_pretrained"])
def test_it_generates_from_a_checkpoint_where_that_lies(carry, scratch, way, shard_size):
    (original := language_model(tie_word_embeddings=True)).save_pretrained(scratch / "model", max_shard_size=shard_size)
    if way == "from_pretrained":
        model = carry(AutoModelForCausalLM.from_pretrained(scratch / "model"))
    else:
        build = functools.partial(language_model, device="meta") if way == "meta" else with_empty_weights
        model = carry(build(tie_word_embeddings=True), checkpoint=scratch / "model")
    assert generated(model) == generated(original) and is_read_in_place(model)


def test_what_fits_is_read_once_and_the_rest_ahead_of_its_use(carry, mount, monkeypatch):
    monkeypatch.setenv("SPILLFS_STRICT", "1")
    language_model(vocab_size=4096, num_hidden_layers=10).save_pretrained(mount / "model")
    model = carry(
        language_model(device="meta", vocab_size=4096, num_hidden_layers=10), checkpoint=mount / "model", spare=2 * MIB
    )
    generated(model)
    with spillfs.torch.Profiler() as profiler:
        generated(model, count=5)
    table = [swap for swap in profiler.swaps if "embed" in swap.name]
    others = [swap for swap in profiler.swaps if swap not in table]
    out_of_memory = report(model).sizes["weights"] - 2 * MIB - report(model).memory["weights"]
    assert sum(swap.nbytes for swap in table) < 10 * KIB
    assert 0 < sum(swap.nbytes for swap in others) < 5 * (out_of_memory + 256 * KIB)
    assert {swap.cause for swap in others} == {"ahead"}


def test_a_checkpoint_of_another_type_or_with_other_names_is_converted(carry, scratch):
    (original := language_model(tie_word_embeddings=True).bfloat16()).model.save_pretrained(scratch / "base")
    for budget in ({}, {"spare": 2 * MIB}, {"budget": "1G"}):
        model = carry(language_model(device="meta", tie_word_embeddings=True), checkpoint=scratch / "base", **budget)
        assert values_of(model) == values_of(original.float())


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_only_routed_experts_are_read_and_the_hot_ones_stay(carry, scratch, implementation):
    options = {"num_hidden_layers": 2, "num_local_experts": 32, "experts_implementation": implementation}
    (original := language_model("Mixtral", **options)).save_pretrained(scratch / "model")
    assert any("experts.31.w1" in name for name in spillfs.load(scratch / "model"))
    model = carry(language_model("Mixtral", "meta", **options), checkpoint=scratch / "model", budget="5M")
    assert generated(model) == generated(original) and is_read_in_place(model)

    def experts_read_for(token):
        with spillfs.torch.Profiler() as profiler, torch.no_grad():
            model(torch.tensor([[token]]))
        return sum(swap.nbytes for swap in profiler.swaps if "experts" in swap.name)

    # Two experts in each of two layers, with three matrices each.
    amounts = [experts_read_for(token) for token in range(10)]
    assert 0 < max(amounts) <= 2 * 2 * 3 * 128 * KIB + KIB
    assert [experts_read_for(77) for _ in range(12)][-1] == 0
    model.save_pretrained(scratch / "again")
    assert values_of(AutoModelForCausalLM.from_pretrained(scratch / "again")) == values_of(original)


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)
        self.branches = torch.nn.ModuleList(torch.nn.Linear(128, 128) for _ in range(40))

    def forward(self, numbers):
        hidden = self.before(torch.ones(128))
        return self.after(sum(self.branches[number](hidden) for number in numbers))


def test_experts_by_any_name_are_not_read_on_a_guess_for_long(carry):
    model, reads = carry(Routed(), spare=512 * KIB).requires_grad_(False), collections.Counter()
    model(range(40)), model(range(40)), model([0]), model([39]), model([20])
    for number in range(1, 39, 3):
        with spillfs.torch.Profiler() as profiler:
            model([number])
        reads.update(swap.name for swap in profiler.swaps if "branches" in swap.name and f".{number}." not in swap.name)
    assert sum(reads.values()) <= 2, reads


def test_a_model_on_the_meta_device_without_a_checkpoint_is_initialised_or_refused(carry):
    model = carry(language_model(device="meta"))
    assert all(0.019 < weight.std() < 0.021 or (weight == 1).all() for weight in model.parameters())
    assert torch.equal(model.model.rotary_emb.inv_freq, language_model().model.rotary_emb.inv_freq)
    for size in (2, 10_000):
        with torch.device("meta"):
            model = Routed()
            model.scale = torch.nn.Parameter(torch.ones(size))
        with pytest.raises(ValueError, match="gives a value to scale;"):
            carry(model)


def test_a_checkpoint_that_does_not_fit_is_refused_before_anything_changes(carry, scratch):
    language_model().save_pretrained(scratch / "model")
    for options, words in (
        ({"num_hidden_layers": 4}, "lacks model.layers.3"),
        ({"vocab_size": 9}, r"shape \[9, 128\]"),
    ):
        with pytest.raises(ValueError, match=words):
            carry(model := language_model(device="meta", **options), checkpoint=scratch / "model")
        assert all(weight.is_meta for weight in model.parameters())
    with pytest.raises(FileNotFoundError, match="absent"):
        carry(model, checkpoint=scratch / "absent")


def test_a_checkpoint_may_be_replaced_but_not_overwritten(carry, scratch):
    (original := language_model()).save_pretrained(scratch / "model")
    model, path = (
        carry(language_model(device="meta"), checkpoint=scratch / "model"),
        scratch / "model/model.safetensors",
    )
    with open(path, "r+b") as file:
        spillfs.save({"other": torch.ones(1)}, path)
        assert generated(model) == generated(original)
        file.write(bytes(8))
    with pytest.raises(OSError, match="checkpoint was overwritten") as failure:
        generated(model)
    assert failure.value.errno == errno.ESTALE


def through_torch(weight):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = [
    *(torch.clone, copy.deepcopy, through_torch, repr, torch.zeros_like, lambda it: pickle.loads(pickle.dumps(it))),
    *(lambda it: it.T[3:, ::2].sum(0), lambda it: it.data.view(torch.int32)[5], lambda it: it.T.reshape(-1)),
    *(lambda it: it.detach().numpy(), lambda it: it[2, 3].item(), lambda it: it.double(), lambda it: it[:0] + 1),
    *(lambda it: torch.cat(it.chunk(4)[::-1]), lambda it: it[[3, -1]], lambda it: it[torch.tensor([[7, 7], [0, 9]])]),
    *(lambda it: it.unsafe_split(64)[1], lambda it: it.type_as(it), lambda it: it.max(1)[1], lambda it: it.to_sparse()),
    lambda it: safetensors.torch.load(safetensors.torch.save({"it": it.data}))["it"],
]
WRITES = [
    *(lambda it: it.mul_(2), lambda it: it[3].zero_(), lambda it: it.copy_(it.T.clone()), lambda it: it.fill_(3)),
    *(lambda it: it[0].copy_(it[100]), lambda it: torch.add(it, 1, out=it), lambda it: torch.nn.init.eye_(it)),
    *(lambda it: it.__setitem__(it > 0, 1), lambda it: torch._foreach_neg_([it, it[4]]), lambda it: it.data.T.tril_()),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("spare", [0, 1500 * KIB])
def test_touching_a_weight_gives_its_true_value(carry, scratch, mode, spare):
    def seen(model):
        results = []
        with mode():
            for index, write in enumerate(WRITES):
                weight = model.branches[index].weight
                array, before = weight.data.numpy(), weight.tolist()
                results += [as_lists(read(weight)) for read in READS]
                write(weight)
                results.append(model(range(40)).tolist())
                assert type(weight) is torch.nn.Parameter or array.tolist() == before
        return results, values_of(model)

    def as_lists(result):
        result = result.to_dense() if torch.is_tensor(result) else result
        return result.tolist() if hasattr(result, "tolist") else result

    safetensors.torch.save_file((original := Routed()).state_dict(), scratch / "file")
    saved = (scratch / "file").read_bytes()
    assert seen(carry(Routed(), checkpoint=scratch / "file", spare=spare)) == seen(original)
    assert (scratch / "file").read_bytes() == saved


def test_what_would_silently_part_a_weight_from_its_value_is_refused(carry):
    model = carry(Routed())
    weight, before = model.after.weight, values_of(model)
    assert isinstance(weight, torch.nn.Parameter) and model.to("cpu").float() is model
    for misuse in (
        *(model.half, model.after.double, model.share_memory, lambda: model.to("meta")),
        *(lambda: setattr(weight, "data", torch.ones(128, 128)), lambda: setattr(weight, "data", model.before.weight)),
        *(weight.data.t_, lambda: weight.data.resize_(3), lambda: weight.data.copy_(torch.ones(3, 3))),
        *(lambda: torch.from_dlpack(weight.data), weight.numpy),
    ):
        with pytest.raises(RuntimeError):
            misuse()
    with pytest.raises(ValueError, match="read-only"):
        weight.data.numpy()[0] = 1
    assert values_of(model) == before == values_of(copy.deepcopy(model).float())


def test_the_directory_comes_from_the_job(mount, monkeypatch):
    monkeypatch.delenv("SPILLFS_DIR", raising=False)
    with pytest.raises(ValueError, match="spillfs run --"):
        offload(Routed(), budget="1M")
    monkeypatch.setenv("SPILLFS_DIR", str(mount.path))
    model = offload(Routed(), budget=" 1 m")
    assert report(model).budget == MIB and len(os.listdir(mount)) == 1


def test_shards_replace_a_checkpoint_whole_and_transformers_loads_them(carry, mount):
    (original := language_model()).config.save_pretrained(mount / "model")
    spillfs.save({"old": torch.ones(1)}, mount / "model/model.safetensors")
    model = carry(language_model())
    for tensors in (((name, it + 1) for name, it in original.state_dict().items()), model.state_dict()):
        spillfs.save(tensors, mount / "model", shard_size="1M")
    shards = set(json.loads((mount / "model/model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(shards) > 2 and set(os.listdir(mount / "model")) == {
        *shards,
        "config.json",
        "model.safetensors.index.json",
    }

    def failing():
        yield from ((str(number), torch.ones(MIB)) for number in range(3))
        yield "0", torch.ones(1)

    with pytest.raises(ValueError, match="given twice"):
        spillfs.save(failing(), mount / "model", shard_size="1M")
    assert len(os.listdir(mount / "model")) == len(shards) + 2
    assert values_of(AutoModelForCausalLM.from_pretrained(mount / "model")) == values_of(original)


def test_a_generator_may_reuse_its_buffer(scratch):
    buffer = torch.zeros(3)
    spillfs.save(((str(number), buffer.fill_(number)) for number in range(3)), scratch, shard_size="1M")
    assert [tensor[0] for tensor in spillfs.load(scratch).values()] == [0, 1, 2]


def test_a_checkpoint_that_would_give_other_numbers_is_refused(carry, scratch):
    def made():
        with torch.device("meta"):
            model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
        model[1].weight = model[0].weight
        return model

    whole = {name: torch.ones_like(tensor, device="cpu") for name, tensor in made().state_dict().items()}
    for change, words in (
        ({"0.bias": torch.ones(64).to(torch.float8_e4m3fn)}, "0.bias is quantised"),
        ({"1.weight": torch.zeros(64, 64)}, "1.weight is tied"),
        ({"2.running_var": None}, "lacks 2.running_var"),
    ):
        spillfs.save(
            {name: tensor for name, tensor in (whole | change).items() if tensor is not None}, scratch / "file"
        )
        with pytest.raises(ValueError, match=words):
            carry(made(), checkpoint=scratch / "file", budget="1M")


def test_aliases_follow_their_weight(carry):
    model = Routed()
    model.register_buffer("row", model.before.weight.detach()[3])
    carry(model)
    shallow = copy.copy(model.after.weight)
    model.before.weight.data.zero_(), model.after.weight.data.zero_()
    assert not model.row.any() and not shallow.any()


EARLIER_ALIASES = {
    "state_dict": lambda model: model.state_dict()["lm_head.weight"],
    "data": lambda model: model.lm_head.weight.data,
    "slice": lambda model: model.lm_head.weight.detach()[3:40:2, 5:].t(),
    "dlpack": lambda model: torch.from_dlpack(model.lm_head.weight.detach()),
    "bytes": lambda model: model.lm_head.weight.detach().view(torch.uint8),
    "with-gradients": lambda model: model.lm_head.weight.t(),
    "parameter": lambda model: torch.nn.Parameter(model.lm_head.weight.detach()),
    "subclass": lambda model: model.lm_head.weight.data.as_subclass(type("Own", (torch.Tensor,), {})),
    "numpy-dlpack": lambda model: numpy.from_dlpack(model.lm_head.weight.detach()),
    "numpy": lambda model: model.lm_head.weight.detach().numpy(),
}


@pytest.mark.parametrize("kind", EARLIER_ALIASES)
def test_an_alias_from_before_the_offloading_follows_its_weight_both_ways(carry, kind):
    def outcome(prepare):
        model = language_model()
        alias = EARLIER_ALIASES[kind](model)
        model, optimizer = prepare(model, torch.optim.AdamW(model.parameters()))
        first = fit(model, optimizer, [0]), alias.tolist()
        with torch.no_grad():
            alias[1] = 0
        return first, fit(model, optimizer, [1]), alias.tolist()

    assert outcome(carry) == outcome(lambda *both: both)


@pytest.mark.parametrize("is_mapped", [False, True], ids=["built", "from_pretrained"])
def test_an_earlier_state_dict_keeps_no_weight_in_memory_and_an_array_is_named(carry, scratch, is_mapped):
    def build():
        return type(saved).from_pretrained(scratch / "saved") if is_mapped else language_model()

    (saved := language_model()).save_pretrained(scratch / "saved")
    least, model = least_budget(build(), directory=scratch), build()
    state, array = model.state_dict(), model.lm_head.weight.detach().numpy()
    with pytest.raises(ValueError, match=r"first delete the .*arrays.* that use lm_head\.weight$"):
        carry(model, budget=least // 2)
    del array
    carry(model, budget=least)
    assert type(state["lm_head.weight"]) is type(model.lm_head.weight.detach()) is not torch.Tensor
    assert not isinstance(state["lm_head.weight"], torch.nn.Parameter)
    assert all(torch.equal(state[name], value) for name, value in saved.state_dict().items())


def linear_layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(8)))


def traced(model):
    return functools.partial(torch.jit.trace(model[0], torch.ones(128)), torch.ones(128))


def made_from_an_array(model):
    arrays = {"weight": numpy.ones((128, 128), "f4")}
    model[0].load_state_dict({"weight": torch.from_numpy(arrays["weight"])}, assign=True)
    return lambda: arrays["weight"]


def by_its_storage(model):
    storage = model[0].weight.untyped_storage()
    return lambda: torch.empty(0).set_(storage)


def over(model, buffer):
    model[0].load_state_dict({"weight": torch.frombuffer(buffer, dtype=torch.float32).view(128, 128)}, assign=True)
    model[0].weight.data.fill_(1)
    return buffer


def made_from_a_bytearray(model):
    deep = {"first": {"second": (over(model, bytearray(64 * KIB)),)}}
    return lambda: numpy.frombuffer(deep["first"]["second"][0])


def made_from_a_mapping(model):
    return functools.partial(numpy.frombuffer, over(model, mmap.mmap(-1, 64 * KIB, flags=mmap.MAP_PRIVATE)))


def in_an_array_of_objects(model):
    holder = numpy.empty(1, object)
    holder[0] = over(model, array.array("b", bytes(64 * KIB)))
    return lambda: numpy.frombuffer(holder[0])


def in_shared_memory(model):
    descriptor, _ = model[0].weight.share_memory_().untyped_storage()._share_fd_cpu_()
    view = open(f"/proc/self/fd/{descriptor}", "rb")  # noqa: SIM115
    return lambda: numpy.fromfile(view, "u1")


def loaded_and_kept(model, path):
    spillfs.save(model.state_dict(), path)
    model.load_state_dict(loaded := spillfs.load(path), assign=True)
    return lambda: loaded["0.weight"]


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize(
    "user",
    [
        *(traced, made_from_an_array, by_its_storage, made_from_a_bytearray, made_from_a_mapping),
        *(in_an_array_of_objects, in_shared_memory, loaded_and_kept),
    ],
)
def test_other_users_of_a_weight_see_it_change(carry, scratch, user):
    model = linear_layers()
    look = user(model, scratch / "saved") if user is loaded_and_kept else user(model)
    carry(model, spare=0)
    model[0].weight.data.zero_()
    assert not look().any() and type(model[-1].weight) is not torch.nn.Parameter


def test_frozen_objects_follow_their_weights_too(carry):
    model = linear_layers()
    look, states = made_from_an_array(model), [model[1:].state_dict()]
    gc.freeze()
    try:
        carry(model, spare=0)
    finally:
        gc.unfreeze()
    model[0].weight.data.zero_(), model[1].weight.data.zero_()
    assert not look().any() and not states[0]["1.weight"].any() and type(model[1].weight) is not torch.nn.Parameter


def test_an_array_that_only_its_weight_refers_to_keeps_nothing_in_memory(carry, scratch):
    numpy.save(scratch / "array.npy", numpy.ones((128, 128), "f4"))
    model = linear_layers()
    model[0].weight.data = torch.from_numpy(numpy.load(scratch / "array.npy", mmap_mode="c"))
    model[1].weight.data = torch.from_numpy(pickle.loads(pickle.dumps(numpy.ones((128, 128), "f4"), 5)))
    assert torch.nn.Parameter not in map(type, carry(model, spare=0).parameters())


def test_an_array_in_a_local_variable_follows_its_weight_and_the_search_keeps_no_variable_alive(carry, request):
    gc.disable(), request.addfinalizer(gc.enable)
    model, array, other = linear_layers(), numpy.ones((128, 128), "f4"), torch.ones(1)
    model[0].load_state_dict({"weight": torch.from_numpy(array)}, assign=True)
    carry(model, spare=0)
    model[0].weight.data.zero_()
    watched = weakref.ref(other)
    del other
    assert not array.any() and watched() is None


def test_an_earlier_graph_holds_its_weights_until_backward_and_data_stays_unversioned(carry, scratch):
    least, model = least_budget(linear_layers(), directory=scratch), linear_layers()
    data, detached, loss = model[1].weight.data, model[1].weight.detach(), model(torch.ones(2, 128)).sum()
    with pytest.raises(ValueError, match="first delete the earlier outputs"):
        carry(model, budget=least)
    loss.backward()
    carry(model, budget=least)
    losses = [model(torch.ones(2, 128)).sum() for _ in range(2)]
    data.clamp_(-1, 1)
    losses[0].backward()
    detached.clamp_(-1, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[1].backward()


def test_inference_mode_takes_the_same_kernels(carry):
    original, hidden = Routed(), torch.randn(4, 9, 128)[:, -2:]
    model = carry(copy.deepcopy(original))
    with torch.inference_mode():
        assert torch.equal(model.after(hidden), original.after(hidden))


def test_a_weight_that_is_being_written_is_not_displaced_by_its_source(carry):
    for uses in range(1, 8):
        model = torch.nn.ModuleDict({"experts": Routed().branches[:12]}).requires_grad_(False)
        weights = [expert.weight for expert in carry(model, spare=100 * KIB).experts]
        weights[0].sum()
        for _ in range(uses):
            weights[1].sum(), weights[2].sum()
        weights[0].copy_(weights[1])
        sums = [weight.sum() for weight in weights]
        assert sums[0] == sums[1]


def test_the_report_rounds_no_small_size_to_nothing():
    report = ModelReport(MIB, {"gradients": 0, "optimizer": 0}, {}, {}, {}, overrun_bytes=5000)
    assert str(report).endswith("took up to 5 KiB more.")
