import sys

import pytest

from forkwright.kernels.cpu.headroom import Headroom
from forkwright.kernels.cpu.memory import reserve
from tests.polling import eventually


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has MADV_POPULATE_WRITE")
def test_prefaulting_goes_a_bounded_distance_ahead_and_changes_no_byte():
    memory = reserve(64 << 20)
    memory[:4096] = 7
    headroom = Headroom(memory, page_bytes=16 << 10)
    headroom.note_step(highest_page=128)
    eventually(lambda: not headroom._is_working())
    assert headroom._faulted_bytes == (128 + 512) * (16 << 10)
    headroom.close()
    assert memory.sum() == 7 * 4096
