"""The notebooks can be read in order: each imports only from those with lower numbers, in its examples too."""

import ast
import json
from pathlib import Path

import pytest

import ssdl_fastai

PACKAGE = Path(ssdl_fastai.__file__).parent
NOTEBOOKS = {path.stem[4:]: path for path in sorted((Path(__file__).parent.parent / "nbs" / "api").glob("*.ipynb"))}
NUMBERS = {name: int(path.name[:3]) for name, path in NOTEBOOKS.items()}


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
    cells = {name: json.loads(path.read_bytes())["cells"] for name, path in NOTEBOOKS.items()}
    code = {name: ["".join(cell["source"]) for cell in cells[name] if cell["cell_type"] == "code"] for name in cells}
    return {name: own_imports("\n".join(code[name])) for name in code}


def test_every_kind_of_import_is_seen():
    source = "import os, ssdl_fastai.a\nfrom .b import x\nfrom . import c\ndef f():\n from ssdl_fastai.d import y"
    assert own_imports(source) == set("abcd")


def test_every_module_has_a_notebook_with_a_number_of_its_own():
    assert {file.stem for file in PACKAGE.glob("[!_]*.py")} == set(NUMBERS)
    assert len(set(NUMBERS.values())) == len(NUMBERS)


def test_no_notebook_imports_from_a_later_one(imports):
    assert "fitting" in imports["training"]
    assert not [(name, other) for name in imports for other in imports[name] if NUMBERS[other] > NUMBERS[name]]


def test_recipes_and_the_command_line_import_nothing_heavy(python):
    loaded = python("import sys, ssdl_fastai.recipes, ssdl_fastai.cli as cli; cli.build_parser(); print(*sys.modules)")
    assert not {"torch", "fastai", "timm", "sklearn", "matplotlib", "pandas"} & set(loaded.split())
