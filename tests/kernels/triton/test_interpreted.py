import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check

CASES = Path(__file__).parent / "cases"


def test_the_cases_pass_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", CASES]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_gpu_check_says_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="There is no GPU"):
        gpu_check.main()
