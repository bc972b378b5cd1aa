"""What a plan says, and what it does."""

import contextlib
import io
import re


def explained(thing):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        thing.explain()
    return output.getvalue()


def promised(thing):
    """The passes and the sorts of the last line."""
    return tuple(
        map(int, re.fullmatch(r"passes: (\d+), sorts: (\d+), scratch: .+", explained(thing).splitlines()[-1]).groups())
    )


def run_as_explained(stream, note=""):
    """A stream's result and its sorts, once the executor's counters agree with `explain`."""
    text, (passes, sorts), result, counts = explained(stream), promised(stream), stream.collect(), stream._counts
    assert not counts["crowded_slabs"] or "routing the points of any slab" in text
    assert (max(1, counts["passes"]), counts["sorts"]) == (passes, sorts), note + text
    return result, sorts


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or original(*arguments))
    return calls
