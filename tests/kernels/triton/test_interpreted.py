import pytest
import torch

from benchmarks import gpu_check


def test_the_cases_pass_under_the_interpreter(interpreted):
    output, _ = interpreted.communicate()
    assert interpreted.returncode == 0, output


def test_gpu_check_says_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="There is no GPU"):
        gpu_check.main()
