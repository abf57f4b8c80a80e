"""CI times no benchmark, so this is what notices when a rename breaks one."""

import importlib
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARKS.glob("*.py")))
def test_a_benchmark_imports_without_running(name, monkeypatch, capsys):
    if name.startswith("gpu_"):
        pytest.importorskip("triton")
    monkeypatch.syspath_prepend(BENCHMARKS)  # As `python benchmarks/NAME.py` does.
    importlib.import_module(f"benchmarks.{name}")
    assert not capsys.readouterr().out
