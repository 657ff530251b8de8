"""Every size in the package is read as the command line reads it."""

import numpy
import pytest

import spillfs
import spillfs.aio
from support.system import KIB, MIB, noise, run

SIZES = {
    "4096": 4096,
    "512m": 512 * MIB,
    "1.5GiB": 1536 * MIB,
    "2GB": 2048 * MIB,
    " 64  kib\r\n": 64 * KIB,
    "4Gi": 4096 * MIB,
    ".5k": 512,
    "5.": 5,
    "7.00 b": 7,
    "0.3K": 307,
    "8191.999999999999999P": (1 << 63) - 2,
}
NONSENSE = ["", ".", "M", "-1", "+1", "1.5", "1..2G", "1,5G", "12Q", "1e9", "5MM", "5iB", "1_0", "8192P", "٣", "1 K B"]


def test_the_package_and_the_command_line_agree(binary):
    def is_accepted(text):
        return "invalid value" not in run(binary, "mount", f"--cache={text}", check=False).stderr

    assert {text: spillfs.BufferPool(limit=text).limit for text in SIZES} == SIZES
    assert all(map(is_accepted, SIZES)) and not any(map(is_accepted, NONSENSE))
    for unfit in (*NONSENSE, -1, 1.5, True, b"1"):
        with pytest.raises(ValueError, match="limit must"):
            spillfs.BufferPool(limit=unfit)


@pytest.mark.parametrize("size", ["1m", numpy.int64(MIB), numpy.uint32(MIB), float(MIB)], ids=repr)
def test_buffers_transfers_and_hints_take_sizes(mount, size):
    data, path = noise(MIB), mount / "file"
    buffer = spillfs.BufferPool(limit=size).allocate(size)
    assert type(buffer.nbytes) is int and buffer.nbytes == MIB
    spillfs.write(path, data, size)
    spillfs.read(path, buffer, size)
    assert buffer.data == data and path.stat().st_size == 2 * MIB
    assert spillfs.evict(path, size) == spillfs.prefetch(path, length=size).result() == MIB
    assert spillfs.aio.aio_handle(block_size=size).sync_pread(buffer, path, size) == 1
