"""Memory that the program has shared itself."""

import ctypes
import errno
import mmap
import os
import tempfile
import threading

import numpy
import pytest
import torch

import spillfs
from support.system import LIBC, MIB, errno_of, noise


def shm_file(size):
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        return mapped(os.dup(file.fileno()), size)


def unsealable_memfd(size):
    return mapped(LIBC.memfd_create(b"test", 0), size)


def mapped(descriptor, size):
    os.ftruncate(descriptor, size + MIB)
    return open(descriptor, "r+b"), mmap.mmap(descriptor, size, offset=MIB)  # noqa: SIM115


def shared_tensor(size):
    return None, torch.empty(size, dtype=torch.uint8).share_memory_()


@pytest.mark.parametrize("make", [shm_file, unsealable_memfd, shared_tensor])
def test_it_moves_with_no_copy_while_it_is_registered(mount, make):
    _file, memory = make(4 * MIB)
    array = memory.numpy() if make is shared_tensor else numpy.frombuffer(memory, "uint8")
    array[:] = numpy.frombuffer(noise(4 * MIB), "uint8")
    with spillfs.register(memory):
        assert spillfs.write(mount / "file", array[MIB : 3 * MIB]).route == "zero-copy"
        assert spillfs.read(mount / "file", array[:MIB], offset=MIB).route == "zero-copy"
    assert (mount / "file").read_bytes() == noise(4 * MIB)[MIB : 3 * MIB]
    assert array.tobytes() == noise(4 * MIB)[2 * MIB : 3 * MIB] + noise(4 * MIB)[MIB:]
    assert spillfs.write(mount / "file", array).route == "file"
    assert mount.stats()["control"]["registered_buffers"] == 0


def test_private_memory_is_refused():
    file, _ = shm_file(MIB)
    private = mmap.mmap(file.fileno(), MIB, flags=mmap.MAP_PRIVATE)
    for memory in bytearray(MIB), torch.zeros(MIB), private, shared_tensor(MIB)[1][::2]:
        with pytest.raises(ValueError, match="shared host memory"):
            spillfs.register(memory)


def test_memory_that_takes_the_place_of_registered_memory_is_not_taken_for_it(mount):
    _file, memory = shm_file(MIB)
    (mount / "file").write_bytes(noise(MIB))
    tensor = torch.frombuffer(memory, dtype=torch.uint8)
    with spillfs.register(tensor):
        assert spillfs.read(mount / "file", tensor).route != "file"
        fixed_private_anonymous = 0x10 | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        LIBC.mmap(ctypes.c_void_p(tensor.data_ptr()), MIB, 3, fixed_private_anonymous, -1, 0)
        assert spillfs.read(mount / "file", tensor).route == "file" and memory[:] == noise(MIB)


@pytest.mark.parametrize("make", [shm_file, unsealable_memfd])
@pytest.mark.parametrize("size", [0, 2 * MIB - 100], ids=["emptied", "inside-its-last-page"])
def test_shrinking_it_is_an_error_that_harms_no_file(mount, make, size):
    file, memory = make(MIB)
    (mount / "file").write_bytes(noise(MIB))
    with spillfs.register(memory):
        spillfs.read(mount / "file", memory)
        file.truncate(size)
        for transfer in spillfs.read, spillfs.write:
            with pytest.raises(spillfs.TransferError, match="shrunk") as failure:
                transfer(mount / "file", memory)
            assert failure.value.errno == errno.EFAULT
    assert (mount / "file").read_bytes() == noise(MIB)


@pytest.mark.parametrize("flags", [(), ("--flush", "lazy"), ("--checksum", "--validate")], ids=" ".join)
def test_shrinking_it_during_transfers_never_harms_the_daemon(volume, flags):
    mount, (file, memory), is_over = volume().start(*flags), unsealable_memfd(8 * MIB), threading.Event()
    (mount / "source").write_bytes(noise(8 * MIB))

    def shrink_and_grow():
        while not is_over.wait(0.002):
            file.truncate(2 * MIB)
            is_over.wait(0.001)
            file.truncate(9 * MIB)

    shrinker, failures = threading.Thread(target=shrink_and_grow), []
    shrinker.start()
    try:
        for index in range(150):
            if index % 4 == 0:
                spillfs.evict(mount / "source")
            with spillfs.register(memory):
                transfer = (spillfs.write, mount / "target") if index % 2 else (spillfs.read, mount / "source")
                failures.append(errno_of(*transfer, memory))
    finally:
        is_over.set()
        shrinker.join()
    assert errno.EFAULT in failures and (mount / "source").read_bytes() == noise(8 * MIB)
    assert mount.stats()["faults"]["checksum_failures"] == 0
    assert "--validate" in flags or mount.stats()["stores"][0]["errors"] == 0


def test_a_read_only_mapping_is_refused_for_what_it_is():
    with pytest.raises(ValueError, match="writable, shared host memory"):
        spillfs.register(mmap.mmap(-1, 4096, prot=mmap.PROT_READ))
