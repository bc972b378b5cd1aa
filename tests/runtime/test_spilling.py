import numpy as np
import pytest

from tensor_engine.runtime import Job, Lifetime, ScratchFile, Spiller


@pytest.mark.parametrize("lifetime", [Lifetime.JOB, None])
def test_segments_read_the_same_from_memory_and_from_scratch(engine, lifetime):
    rows = np.arange(30, dtype=np.uint32).reshape(10, 3)
    with Job(engine) as job:
        spiller = Spiller(job.local_task(), lifetime)
        kept = spiller.keep(rows, np.array([0, 4, 4, 9, 10]))
        assert isinstance(kept, ScratchFile) == (lifetime is None)
        assert bytes(kept.read()) == rows.tobytes() and kept.segments(1, 2).nbytes == 0
        assert bytes(kept.segments(1, 3).start_read()()) == rows[4:9].tobytes()
        assert [bytes(spiller.keep(data).read()) for data in (b"abc", bytearray())] == [b"abc", b""]


def test_data_is_spilled_beyond_the_allowance_or_the_room_and_gives_its_room_back(engine):
    with Job(engine) as job:
        room, spiller = job.room(Lifetime.JOB), Spiller(job.local_task(), Lifetime.JOB, max_held=2500)
        kept = [spiller.keep(bytes(1000)) for _ in range(3)]
        assert [isinstance(each, ScratchFile) for each in kept] == [False, False, True]
        assert isinstance(Spiller(job.local_task(), Lifetime.JOB).keep(bytes(room)), ScratchFile)
        assert job.room(Lifetime.JOB) < room
        del kept
        assert job.room(Lifetime.JOB) == room
