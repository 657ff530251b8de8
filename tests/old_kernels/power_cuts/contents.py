"""The versions of the files that a power cut catches."""

from pathlib import Path

from support.system import KIB, MIB, noise

VERSIONS = ("old", "new", "newest")
PAGE = 4 * KIB


def contents(path, version):
    """A name's suffix does not count, so that `ckpt.tmp` can become `ckpt`."""
    stem = Path(path).stem
    return noise(PAGE + 5 if stem.endswith("small") else 6 * MIB + 5, seed=f"{stem} {version}")


def describe(path, data):
    """The version that `data` is, "empty", or what its pages are."""
    versions = {version: contents(path, version) for version in VERSIONS}
    for version, whole in (versions | {"empty": b""}).items():
        if data == whole:
            return version
    versions["zeros"] = bytes(len(data))

    def origin(page):
        return next((version for version, whole in versions.items() if whole[page] == data[page]), "unknown")

    origins = {origin(slice(start, start + PAGE)) for start in range(0, len(data), PAGE)}
    return f"{len(data)} bytes, with pages of {' and '.join(sorted(origins))}"
