"""Imports point down the layers of docs/architecture.md, and never in a circle."""

import ast
import graphlib
import re

import pytest

from support.system import REPOSITORY

SOURCE, PACKAGE = REPOSITORY / "src", REPOSITORY / "python/spillfs"
ARCHITECTURE = (REPOSITORY / "docs/architecture.md").read_text()
LAYERS = re.findall(r"^\| `src/(\w+)`", ARCHITECTURE, re.MULTILINE)


def without_tests(file):
    return file.read_text().split("#[cfg(test)]\nmod tests")[0]


def siblings_used_by(file):
    exported = re.findall(r"^(?:pub )?use (\w+)::(.*?);", (file.parent / "mod.rs").read_text(), re.M | re.S)
    homes = {name: module for module, names in exported for name in re.findall(r"\w+", names)}
    paths = re.findall(r"\bsuper::(\w+|\{.*?\};)", without_tests(file), re.DOTALL)
    return {homes.get(name, name) for path in paths for name in re.findall(r"\w+", path)}


def modules_used_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for path in (module, *(module / alias.name for alias in node.names)):
                yield from filter(lambda source: source.is_file(), [path.with_suffix(".py")])


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_every_directory_is_a_layer():
    assert sorted(LAYERS) == sorted(path.name for path in SOURCE.iterdir() if path.is_dir())


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_uses_only_those_below_it(layer):
    text = "".join(map(without_tests, (SOURCE / layer).rglob("*.rs")))
    assert set(re.findall(r"\bcrate::(\w+)", text)) <= set(LAYERS[LAYERS.index(layer) :])


@pytest.mark.parametrize(
    "directory", [file.parent for file in sorted(SOURCE.rglob("mod.rs"))], ids=lambda path: path.name
)
def test_rust_files_import_in_no_circle(directory):
    files = [file for file in directory.glob("*.rs") if file.stem != "mod"]
    assert circle_in({file.stem: siblings_used_by(file) for file in files}) is None


def test_the_volume_has_one_block_of_methods_and_no_component_knows_it():
    texts = [re.sub(r"//.*", "", without_tests(file)) for file in (SOURCE / "volume").rglob("*.rs")]
    assert sum(text.count("impl Volume ") for text in texts) == 1
    components = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| `[A-Z][^|]*", ARCHITECTURE, re.MULTILINE)))
    homes = [text for name in components for text in texts if re.search(rf"\b(impl|struct) {name}\b", text)]
    assert len(homes) >= len(components) > 10 and not any(re.search(r"\b(Volume|Handle)\b", text) for text in homes)


def test_python_modules_and_subpackages_import_in_no_circle():
    modules = {file: set(modules_used_by(file)) for file in PACKAGE.rglob("*.py")}
    assert any(modules.values()) and circle_in(modules) is None
    subpackages = {}
    for file, used in modules.items():
        homes = [path.relative_to(PACKAGE).parts[0] for path in (file, *used)]
        subpackages.setdefault(homes[0], set()).update(set(homes) - {homes[0]})
    assert circle_in(subpackages) is None
