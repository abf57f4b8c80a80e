from forkwright.kernels.cpu.headroom import Headroom
from forkwright.kernels.cpu.memory import reserve


def test_memory_is_taken_a_bounded_way_ahead_and_keeps_its_bytes():
    memory = reserve(64 << 20)
    memory[:4096] = 7
    headroom = Headroom(memory, page_bytes=16 << 10)
    headroom.note_step(highest_page=128)
    if headroom._worker:
        headroom._worker.join()
        assert headroom._ready == 10 << 20
    headroom.close()
    assert memory.sum() == 7 * 4096
