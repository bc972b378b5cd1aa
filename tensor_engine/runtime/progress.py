"""Telling the user how far a job is."""

import sys
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

#: Called with the phase's name, the entries done and the entries in all, if that is known.
ProgressCallback: TypeAlias = Callable[[str, int, int | None], object]

_QUIET_SECONDS = 0.5  # unless a bar was asked for, jobs that end sooner show none
_display = threading.Lock()  # a terminal has room for one live display


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """One job's progress, sent to a callback or drawn as a bar per phase."""

    def __init__(self, setting: bool | ProgressCallback | None) -> None:
        self._callback = setting if callable(setting) else None
        self._phases: dict[str, tuple[int, int | None]] = {}
        self._rows: dict[str, Any] = {}
        self._bars: Any = None
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._closed = False
        if setting is True:
            self._show(transient=False)
        elif setting is None and _is_interactive():
            self._timer = threading.Timer(_QUIET_SECONDS, self._show, kwargs={"transient": True})
            self._timer.daemon = True
            self._timer.start()

    def _show(self, transient: bool) -> None:
        from rich import progress
        from rich.console import Console

        with self._lock:
            if self._closed or not _display.acquire(blocking=False):
                return
            self._bars = progress.Progress(
                "{task.description}",
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                "{task.completed:,} entries",
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=transient,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bars.start()
            for phase in self._phases:
                self._draw(phase)

    def _draw(self, phase: str) -> None:
        done, total = self._phases[phase]
        if (row := phase.partition(":")[0]) not in self._rows:  # What follows a colon is the state of an iteration.
            self._rows[row] = self._bars.add_task(phase, total=total)
        self._bars.update(self._rows[row], description=phase, completed=done, total=total)

    def update(self, phase: str, done: int, total: int | None) -> None:
        if self._callback:
            self._callback(phase, done, total)
        with self._lock:
            self._phases[phase] = done, total
            if self._bars:
                self._draw(phase)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        with self._lock:
            self._closed = True
            bars, self._bars = self._bars, None
        if bars:
            bars.stop()
            _display.release()
