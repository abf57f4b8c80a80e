"""Image features, M-RoPE and bidirectional spans, through the engine."""

from unittest.mock import patch

import pytest

from tests.images.test_families import JOBS, Tiny, answers, check
from tests.kernels.triton.support import DEVICE


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_family_that_reads_images_matches_transformers(tmp_path, name):
    tiny, options = Tiny(name, tmp_path), {"kernels": "triton", "device": str(DEVICE), "dtype": "float32"}
    with patch("forkwright.grammar.Compiler.prepare"), tiny.start(step_tokens=32, **options) as runtime:
        check(tiny, answers(runtime, JOBS[:1]), JOBS[:1])
