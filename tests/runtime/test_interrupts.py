"""Ctrl-C at each step of making or ending an object that has a clean-up."""

import gc
import itertools
import os
import sys

import pytest

from tensor_engine.runtime import Lifetime
from tensor_engine.runtime.budget import Buffers, Ledger
from tensor_engine.runtime.scratch import Scratch, ScratchDir
from tensor_engine.storage.reader import RangeReader


def interruptions(action):
    """Run `action` again and again, with a Ctrl-C at its first call of a function, then its second, and so on."""
    for number in itertools.count():
        calls, was_raised = itertools.count(), False

        def interrupt(frame, event, argument, calls=calls, number=number):
            if next(calls) == number:
                raise KeyboardInterrupt

        before = sys.gettrace()
        gc.disable()  # Otherwise the clean-up of another test's objects could be interrupted.
        try:
            sys.settrace(interrupt)
            action()
        except KeyboardInterrupt:
            was_raised = True
        finally:
            sys.settrace(before)
            gc.enable()
        if next(calls) <= number:
            return
        assert was_raised, "The Ctrl-C was swallowed."
        yield number


def test_a_lease_gives_its_room_back_and_raises_only_the_interrupt():
    ledger = Ledger(2**24)
    room = ledger.room(Lifetime.JOB, 2**24)
    rooms = [
        ledger.room(Lifetime.JOB, 2**24) for _ in interruptions(lambda: ledger.hold(100, Lifetime.JOB, 2**24) and None)
    ]
    assert len(rooms) > 3 and set(rooms) == {room}


def test_a_task_that_is_interrupted_as_it_starts_gives_its_room_back(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    ledger = Ledger(2**24)
    monkeypatch.setattr(ledger, "drop_buffers", interrupt)
    with pytest.raises(KeyboardInterrupt), ledger.running(2**23, Buffers()):
        pass
    assert not ledger._running


@pytest.mark.parametrize("step", ["mkdir", "open", "rename"])
def test_a_half_made_scratch_folder_is_removed(scratch, monkeypatch, step):
    real, space = getattr(os, step), Scratch(str(scratch))

    def interrupted(path, *arguments, **options):
        result = real(path, *arguments, **options)
        if "tensor-engine-" in str(path):
            monkeypatch.undo()
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(os, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        ScratchDir(space).storage()
    assert not os.listdir(scratch)


def test_a_half_made_reader_can_be_closed():
    reader = RangeReader.__new__(RangeReader)
    reader.close()
    assert reader.closed
