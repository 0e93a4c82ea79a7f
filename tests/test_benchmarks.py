"""The benchmarks' scripts are too slow for every check, but they must keep up with the package."""

import importlib
from pathlib import Path

import pytest

NBS = Path(__file__).parent.parent / "nbs"


@pytest.mark.parametrize("script", sorted(NBS.glob("benchmarks/*.py")), ids=lambda script: script.stem)
def test_a_script_finds_all_that_it_imports(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    assert importlib.import_module(script.stem).__file__ == str(script)
