"""Tensors by name, against the safetensors package."""

import errno
import json
import os
import sys
import threading

import numpy
import pytest

import spillfs
from spillfs._safetensors import header
from support.system import MIB, REPOSITORY, Child, run

torch = pytest.importorskip("torch", reason="most of these need torch")
import safetensors.numpy  # noqa: E402
import safetensors.torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def contents(tensors):
    """What must be equal, NaNs included."""

    def described(tensor):
        if isinstance(tensor, numpy.ndarray):
            return tensor.dtype.name, tensor.shape, tensor.astype(tensor.dtype.name).tobytes()
        return (
            tensor.dtype,
            tensor.shape,
            tensor.detach().resolve_conj().flatten().contiguous().view(torch.uint8).numpy().tobytes(),
        )

    return {name: described(tensor) for name, tensor in tensors.items()}


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    made = {
        code: torch.randint(2 if code == "BOOL" else 256, (3, 56), dtype=torch.uint8).view(getattr(torch, kind.name))
        for code, kind in header.DATA_TYPES.items()
    }
    made |= {"odd": torch.ones(3, dtype=torch.uint8), "scalar": torch.tensor(2.5), "empty": torch.empty(0, 4)}
    return made | {'a "name"/é\n': torch.randn(5 * MIB + 3), "half": torch.randn(MIB + 1).half()}


@pytest.fixture(params=["mount", "plain directory"])
def path(request, scratch):
    directory = request.getfixturevalue("mount").path if request.param == "mount" else scratch
    return directory / "new/parents/model.safetensors"


def test_files_are_interchangeable_both_ways(tensors, path):
    spillfs.save(tensors, path, {"step": "7"})
    assert contents(safetensors.torch.load_file(path)) == contents(tensors) == contents(spillfs.load(path))
    assert list(spillfs.load(path)) == sorted(tensors)
    assert safetensors.safe_open(path, "pt").metadata() == {"format": "pt", "step": "7"}
    safetensors.torch.save_file(tensors, path)
    assert contents(spillfs.load(path)) == contents(tensors)
    assert os.listdir(path.parent) == [path.name]


def test_arrays_come_back_as_arrays(path):
    arrays = {
        "a": numpy.arange(12.0).reshape(3, 4).T,
        "big-endian": numpy.arange(5, dtype=">i4"),
        "0": numpy.array(True),
    }
    arrays["read-only"] = numpy.frombuffer(b"bytes", "uint8")
    spillfs.save(arrays, path)
    assert contents(spillfs.load(path)) == contents(safetensors.numpy.load_file(path)) == contents(arrays)
    assert spillfs.load(path, device="cpu")["a"].tolist() == arrays["a"].tolist()
    spillfs.save({"a": torch.ones(2), "b": torch.ones(2).bfloat16()}, path)
    assert spillfs.load(path, "a", framework="numpy")["a"].dtype == numpy.float32
    with pytest.raises(TypeError, match="'b' has the dtype bfloat16, which numpy lacks"):
        spillfs.load(path, framework="numpy")


def test_views_and_shared_tensors_are_saved_as_they_look(path):
    whole = torch.nn.Parameter(torch.randn(64, 64))
    views = {"whole": whole, "again": whole, "t": whole.t(), "part": whole[3::2], "wide": whole[0].expand(5, -1)}
    views["conjugate"] = torch.randn(4, dtype=torch.complex64).conj()
    spillfs.save(views, path)
    assert contents(spillfs.load(path)) == contents(views)


def test_nothing_is_copied_on_the_way_but_private_memory(mount, monkeypatch):
    monkeypatch.setenv("SPILLFS_STRICT", "1")
    pooled = spillfs.default_pool().tensor(2 * MIB + 5).normal_()
    tensors = {"pooled": pooled, "private": torch.randn(3 * MIB), **{str(n): torch.randn(n) for n in range(99)}}
    spillfs.save(tensors, mount / "file")
    safetensors.torch.save_file(tensors, mount / "theirs")
    for name in ("file", "theirs"):
        spillfs.evict(mount.path)
        before = mount.stats()["route_bytes"]["zero-copy"]
        loaded = spillfs.load(mount / name)
        assert contents(loaded) == contents(tensors)
        # Reading the header has cached the first block.
        assert mount.stats()["route_bytes"]["zero-copy"] - before > 19 * MIB
    assert spillfs.write(mount / "back", loaded["pooled"].view(torch.uint8)[:64]).route in ("zero-copy", "cache")


def test_only_the_chosen_tensors_are_read(mount, tensors):
    spillfs.save(tensors, mount / "file")
    before = sum(mount.stats()["route_bytes"].values())
    chosen = spillfs.load(mount / "file", (name for name in ("half", "odd", "F32")))
    assert contents(chosen) == contents({name: tensors[name] for name in chosen}) and list(chosen)[0] == "half"
    assert sum(mount.stats()["route_bytes"].values()) - before < 2.1 * MIB
    assert spillfs.load(mount / "file", []) == {}
    assert spillfs.load(mount / "file", "odd", device="meta")["odd"].is_meta
    with pytest.raises(KeyError, match="has no tensor 'Half'"):
        spillfs.load(mount / "file", ["Half"])


def test_save_async_lets_go_of_the_tensors_and_keeps_the_order(path, monkeypatch):
    gate, replace = threading.Event(), os.replace
    monkeypatch.setattr(os, "replace", lambda *given, **named: gate.wait(20) and replace(*given, **named))
    large, small = spillfs.default_pool().tensor(12 * MIB).fill_(1), torch.zeros(1)
    first = spillfs.save_async({"weights": large}, path.with_name("first"))
    saves = [first, spillfs.save_async({"weights": large.fill_(2)}, path), spillfs.save_async({"weights": small}, path)]
    large.fill_(9), small.fill_(9)
    assert not any(save.done() for save in saves) and not path.exists()
    gate.set()
    assert spillfs.load(path)["weights"].tolist() == [0]
    assert spillfs.load(path.with_name("first"))["weights"].unique().tolist() == [1]
    assert [save.result() for save in saves] == [None] * 3


@pytest.mark.parametrize("save", [spillfs.save, lambda *given: spillfs.save_async(*given).result()])
def test_a_failed_save_leaves_the_old_file_and_no_draft(volume, save):
    path = volume().start("--capacity", "8M") / "file"
    save({"old": torch.ones(3)}, path)
    with pytest.raises(spillfs.TransferError) as failure:
        save({"new": torch.ones(16 * MIB)}, path)
    assert (failure.value.errno, failure.value.filename) == (errno.ENOSPC, str(path))
    assert list(spillfs.load(path)) == ["old"] and os.listdir(path.parent) == ["file"]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([torch.ones(1)], "a dict of tensors, not list"),
        ({1: torch.ones(1)}, "1 cannot be the name"),
        ({"__metadata__": torch.ones(1)}, "cannot be the name"),
        ({"a": [1]}, "'a' must be a torch tensor or a numpy array, not list"),
        ({"a": torch.eye(2).to_sparse()}, "'a' is not a plain, dense tensor"),
        ({"a": torch.ones(1, device="meta")}, "'a' is not a plain, dense tensor"),
        ({"a": numpy.array([None])}, "'a' has the dtype object"),
        ({"a": torch.ones(1, dtype=torch.complex128)}, "'a' has the dtype complex128"),
    ],
)
def test_what_cannot_be_saved_is_named_and_makes_nothing(scratch, tensors, message):
    with pytest.raises((TypeError, ValueError), match=message):
        spillfs.save(tensors, scratch / "new/file")
    assert not (scratch / "new").exists()


def test_paths_that_are_no_file_are_named(scratch):
    for call in (lambda: spillfs.save({}, scratch), lambda: spillfs.load(scratch)):
        with pytest.raises(OSError, match="directory") as failure:
            call()
        assert failure.value.filename == str(scratch)
    with pytest.raises(FileNotFoundError):
        spillfs.load(scratch / "missing")


def file_with(document, nbytes=8):
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    return len(text).to_bytes(8, "little") + text + bytes(range(nbytes))


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


DAMAGED = {
    "has only 3 bytes": b"abc",
    "the format allows 100000000": b"PK\x03\x04\0\0\x08\x08 from torch.save",
    "claims 99 bytes, but the file has 10": (99).to_bytes(8, "little") + b"{}",
    "not JSON: Expecting": file_with(b'{"a":'),
    "not JSON: 'utf-8'": file_with(b'{"\xff":1}'),
    "not JSON: maximum recursion": file_with(b"[" * 200_000),
    "not a JSON object": file_with([]),
    "has 'a' twice": file_with(b'{"a":1,"a":2}'),
    "metadata must map strings": file_with({"__metadata__": {"a": 1}}),
    "'a' has the unknown dtype 'F31'": file_with({"a": entry("F31")}),
    "'a' has the unknown dtype None": file_with({"a": 1}),
    "'a' needs a shape": file_with({"a": entry(shape=[-2, -1])}),
    "'b' needs a shape": file_with({"b": entry(shape=[1 << 62] * 100_000)}),
    "has 8 bytes, which does not fit F32 of shape": file_with({"a": entry(shape=[3])}),
    "'b' starts at 4, but the one before ends at 8": file_with({"a": entry(), "b": entry(offsets=(4, 12))}, 12),
    "take 8 bytes, but 7 follow": file_with({"a": entry()}, 7),
    "take 8 bytes, but 9 follow": file_with({"a": entry()}, 9),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_is_named_with_its_fault(scratch, message):
    (scratch / "file").write_bytes(DAMAGED[message])
    with pytest.raises(ValueError, match=f"file' is not a whole safetensors file: .*{message}"):
        spillfs.load(scratch / "file")


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_elements_that_are_out_of_line_in_the_file_are_aligned_in_memory(scratch, framework):
    document = json.dumps({"a": entry("I32")}).encode().ljust(61)
    (scratch / "file").write_bytes(file_with(document))
    loaded = numpy.asarray(spillfs.load(scratch / "file", framework=framework)["a"])
    assert loaded.flags.aligned and loaded.tolist() == [0x03020100, 0x07060504]


def test_after_a_fork_each_process_has_its_own_loaded_tensors(mount):
    for value in (1, 2):
        spillfs.save({"a": numpy.full(MIB, value, "u1"), "b": numpy.full(MIB, value, "u1")}, mount / str(value))
    loaded, (wait, go_on), (await_change, changed) = spillfs.load(mount / "1"), os.pipe(), os.pipe()

    def in_child():
        loaded["a"] += 5
        os.write(changed, b".")
        os.read(wait, 1)
        return {name: set(array.tolist()) for name, array in loaded.items()}

    child = Child(in_child)
    loaded["b"] += 7
    os.read(await_change, 1)
    assert set(loaded["a"].tolist()) == {1} and set(loaded["b"].tolist()) == {8}
    loaded.clear()
    assert set(spillfs.load(mount / "2")["a"].tolist()) == {2}
    os.write(go_on, b".")
    assert child.result() == {"a": {6}, "b": {1}}
    for descriptor in (wait, go_on, await_change, changed):
        os.close(descriptor)


def test_loads_between_forks_take_memory_in_proportion(mount):
    spillfs.save({"a": numpy.ones(5000, "f4")}, mount / "small")
    kept, before = [], spillfs.default_pool().stats().reserved
    for _ in range(30):
        kept.append(spillfs.load(mount / "small"))
        Child(int).result()
    assert spillfs.default_pool().stats().reserved - before < 12 * MIB
    assert all(loaded["a"].sum() == 5000 for loaded in kept)


def test_loading_a_directory_waits_for_a_save_into_it(mount):
    spillfs.save_async({"a": numpy.ones(16 * MIB, "u1")}, mount / "new/model.safetensors")
    (mount / "new/model.safetensors.index.json").write_text('{"weight_map": {"a": "stale.safetensors"}}')
    assert spillfs.load(mount / "new")["a"].all()


def test_a_failed_save_that_nobody_asks_about_warns(mount):
    program = (
        "import spillfs, numpy, os, sys; os.replace = os.rmdir; spillfs.save_async({'a': numpy.ones(9)}, sys.argv[1])"
    )
    done = run(
        sys.executable, "-c", program, mount / "file", env=os.environ | {"PYTHONPATH": str(REPOSITORY / "python")}
    )
    assert "a save failed" in done.stderr and not (mount / "file").exists()


def test_a_file_keeps_its_mode_and_a_strict_refusal_makes_no_directory(mount, scratch, monkeypatch):
    (mount / "file").touch(0o600)
    spillfs.save({"a": numpy.ones(9)}, mount / "file")
    assert (mount / "file").stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("SPILLFS_STRICT", "1")
    with pytest.raises(spillfs.TransferError, match="not on a spillfs mount"):
        spillfs.save({"a": numpy.ones(9)}, scratch / "new/file")
    assert not (scratch / "new").exists()


def test_a_sharded_checkpoint_loads_by_its_directory_or_its_index(scratch):
    tensors = {name: torch.full((3,), float(index)) for index, name in enumerate("abc")}
    homes = {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}
    with pytest.raises(spillfs.TransferError, match="holds no safetensors file"):
        spillfs.load(scratch)
    spillfs.save({"b": tensors["b"]}, scratch / "two.safetensors")
    assert list(spillfs.load(scratch)) == ["b"]
    spillfs.save({name: tensors[name] for name in "ac"}, scratch / "one.safetensors")
    with pytest.raises(ValueError, match="name the file to load"):
        spillfs.load(scratch)
    (index := scratch / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for path in (scratch, index):
        torch.testing.assert_close(spillfs.load(path), tensors)
    (scratch / "two.safetensors").unlink()
    assert list(spillfs.load(scratch, ["c", "a"])) == ["c", "a"]
    with pytest.raises(FileNotFoundError, match="two.safetensors"):
        spillfs.load(scratch)
    with pytest.raises(KeyError, match="has no tensor 'd'"):
        spillfs.load(scratch, "d")
    for text, fault in {"{": "not JSON", "[]": "no weight_map", '{"weight_map": {"a": 1}}': "no weight_map"}.items():
        index.write_text(text)
        with pytest.raises(ValueError, match=f"is not the index of a checkpoint: .*{fault}"):
            spillfs.load(scratch)


def test_a_type_that_torch_lacks_stops_only_its_own_tensor(scratch):
    entries = {"a": entry("F6_E2M3", (4,), (0, 3)), "b": entry("F99", (1,), (3, 4)), "c": entry("U8", (4,), (4, 8))}
    (scratch / "file").write_bytes(file_with(entries))
    assert spillfs.load(scratch / "file", "c")["c"].tolist() == [4, 5, 6, 7]
    with pytest.raises(TypeError, match="'a' has the dtype F6_E2M3, which torch lacks"):
        spillfs.load(scratch / "file", "a")


def test_the_order_of_the_dicts_does_not_change_the_file(scratch):
    tensors, metadata = {"b": torch.ones(2), "a": torch.zeros(3), "c": torch.ones(1).half()}, {"y": "1", "x": "2"}
    spillfs.save(tensors, scratch / "one", metadata)
    spillfs.save(dict(reversed(tensors.items())), scratch / "other", dict(reversed(metadata.items())))
    assert (scratch / "one").read_bytes() == (scratch / "other").read_bytes()
