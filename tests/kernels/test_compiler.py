import signal

import pytest

from forkwright.kernels.cpu.compiler import _interrupt_deferred


def test_ctrl_c_during_compilation_is_raised_after_it():
    steps = []

    def compile_kernel():
        with _interrupt_deferred():
            signal.raise_signal(signal.SIGINT)
            steps.append("finished")

    with pytest.raises(KeyboardInterrupt):
        compile_kernel()
    assert steps == ["finished"]
