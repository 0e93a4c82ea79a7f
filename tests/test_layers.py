"""Imports point downwards only. A notebook's first digit is its layer."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import ssdl_fastai

PACKAGE = Path(ssdl_fastai.__file__).parent
LAYERS = {
    notebook.stem.split("_", 1)[1]: int(notebook.name[0])
    for notebook in (Path(__file__).parent.parent / "nbs" / "api").glob("*.ipynb")
}


def own_imports(source):
    """The package's modules that `source` imports, inside functions too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = ".".join(filter(None, ["ssdl_fastai" if node.level else "", node.module]))
            names += [f"{parent}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("ssdl_fastai.")} - {"__version__"}


@pytest.fixture(scope="module")
def imports():
    return {file.stem: own_imports(file.read_bytes()) for file in PACKAGE.glob("[!_]*.py")}


def test_every_kind_of_import_is_seen():
    source = "import os, ssdl_fastai.a\nfrom .b import x\nfrom . import c\ndef f():\n from ssdl_fastai.d import y"
    assert own_imports(source) == set("abcd")


def test_every_module_has_a_notebook(imports):
    assert set(imports) == set(LAYERS)


def test_no_module_imports_from_a_higher_layer(imports):
    assert not [(name, other) for name in imports for other in imports[name] if LAYERS[other] > LAYERS[name]]


def test_imports_form_no_cycle(imports):
    TopologicalSorter(imports).prepare()


def test_recipes_and_the_command_line_import_nothing_heavy(python):
    loaded = python("import sys, ssdl_fastai.recipes, ssdl_fastai.cli as cli; cli.build_parser(); print(*sys.modules)")
    assert not {"torch", "fastai", "timm", "sklearn", "matplotlib", "pandas"} & set(loaded.split())
