"""Ending a program at a chosen task, and running it again."""

from collections import Counter
from contextlib import contextmanager

import pytest

import tensor_engine as te
from tensor_engine.runtime import Job

#: How the phases begin whose tasks can be kept. They are counted even if they are not, so that tests notice that.
KEPT = "sort", "merge", "accumulate", "write", "parse", "code", "route", "reroute", "read", "return", "count", "new"


class Killed(BaseException):
    pass


class Runs:
    """Runs a program again and again on one scratch folder, and counts the tasks that are and are not skipped."""

    def __init__(self, scratch, monkeypatch):
        monkeypatch.setattr(te.store.writing, "_PART_ENTRIES", (500, 500))
        monkeypatch.setattr(te.execute.as_given, "_WORTH_OPENING", 500)
        monkeypatch.setattr(te.runtime.job, "MIN_PARTITION", 500)
        self.scratch, self.done, self.skipped, self._left = scratch, Counter(), Counter(), None
        real = Job.map

        def counted(job, phase, *arguments, **options):
            results = real(job, phase, *arguments, **options)
            while True:
                before = job.counts["resumed"]
                if (result := next(results, self)) is self:
                    return
                is_kept = phase.startswith(KEPT) or (phase == "measure" and job.is_keeping)
                if (is_kept and options.get("keep", True)) or phase.startswith(("iterate", "multiply", "sample")):
                    (self.skipped if job.counts["resumed"] > before else self.done)[phase.partition(":")[0]] += 1
                    if self.done.total() == self._left:
                        raise Killed
                yield result

        monkeypatch.setattr(Job, "map", counted)

    @contextmanager
    def engine(self, after=None, **options):
        self.done, self.skipped, self._left = Counter(), Counter(), after
        settings = {"memory": "64KiB", "scheduler": "synchronous", **options}
        with te.Engine(scratch=self.scratch, resume=True, **settings) as engine:
            yield engine

    def killed(self, program, after=None, **options):
        """It ends after so many tasks, or else just before its clean finish."""
        with pytest.raises(Killed), self.engine(after, **options) as engine:
            program(engine)
            assert after is None
            raise Killed

    def finished(self, program, **options):
        with self.engine(**options) as engine:
            return program(engine)
