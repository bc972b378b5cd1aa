"""Showing the user how far a job has got."""

import contextvars
import html
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from tensor_engine import notes

#: A callback gets the name of the phase, the number of entries done, and their total, or None if that is not known.
ProgressCallback: TypeAlias = Callable[[str, int, int | None], object]

_QUIET_SECONDS = 0.5  # A job that ends sooner than this shows no bar, unless one was asked for.
_REDRAW_SECONDS = 0.2  # Each drawing in a notebook is a message to the browser.
_display = threading.Lock()  # A terminal has room for only one live display.

_Phases: TypeAlias = dict[str, tuple[int, int | None]]


class _TerminalBars:
    def __init__(self, transient: bool) -> None:
        from rich import progress
        from rich.console import Console

        self._rows: dict[str, Any] = {}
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
        notes.printers.append(partial(self._bars.console.out, highlight=False))

    def draw(self, phases: _Phases, phase: str) -> None:
        done, total = phases[phase]
        if phase not in self._rows:
            self._rows[phase] = self._bars.add_task(phase, total=total)
        self._bars.update(self._rows[phase], completed=done, total=total)

    def close(self, phases: _Phases) -> None:
        notes.printers.clear()
        self._bars.stop()


class _NotebookBars:
    """Progress bars in plain HTML, which is replaced as the job goes on. rich's live display would need ipywidgets."""

    def __init__(self, transient: bool) -> None:
        from IPython.display import display

        self._transient, self._drawn = transient, -math.inf
        self._output = display(self._content({}), raw=True, display_id=True)

    @staticmethod
    def _content(phases: _Phases) -> dict[str, str]:
        lines, rows = [], []
        for phase, (done, total) in phases.items():
            count = f"{done:,} entries" if total is None else f"{done:,} of {total:,} entries"
            bar = "<progress>" if total is None else f'<progress value="{done if total else 1}" max="{total or 1}">'
            lines.append(f"{phase}: {count}")
            rows.append(f"<tr><td>{html.escape(phase)}</td><td>{bar}</progress></td><td>{count}</td></tr>")
        return {"text/plain": "\n".join(lines), "text/html": f"<table>{''.join(rows)}</table>" * bool(rows)}

    def draw(self, phases: _Phases, phase: str) -> None:
        if time.monotonic() - self._drawn > _REDRAW_SECONDS or phases[phase][0] in (0, phases[phase][1]):
            self._drawn = time.monotonic()
            self._output.update(self._content(phases), raw=True)

    def close(self, phases: _Phases) -> None:
        self._output.update(self._content({} if self._transient else phases), raw=True)


class Progress:
    """Reports one job's progress to a callback, or draws it as a bar for each phase."""

    def __init__(self, setting: bool | ProgressCallback | None) -> None:
        self._callback = setting if callable(setting) else None
        self._phases: _Phases = {}
        self._bars: _TerminalBars | _NotebookBars | None = None
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._closed = False
        if setting is True:
            self._show(transient=False)
        elif setting is None and notes.is_watched():
            # The context is copied, because a notebook's kernel uses it to find the cell that an output belongs to.
            self._timer = threading.Timer(_QUIET_SECONDS, contextvars.copy_context().run, [self._show, True])
            self._timer.daemon = True

    def _show(self, transient: bool) -> None:
        with self._lock:
            if self._closed or not _display.acquire(blocking=False):
                return
            try:
                self._bars = (_NotebookBars if notes.in_notebook() else _TerminalBars)(transient)
            except BaseException:
                _display.release()
                raise
            for phase in self._phases:
                self._bars.draw(self._phases, phase)

    def update(self, phase: str, done: int, total: int | None) -> None:
        if self._callback:
            self._callback(phase, done, total)
        with self._lock:
            # Starting a thread takes longer than looking up a cell, so only a job that has phases does it.
            if self._timer and not self._phases:
                self._timer.start()
            self._phases[phase] = done, total
            if self._bars:
                self._bars.draw(self._phases, phase)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        with self._lock:
            self._closed = True
            bars, self._bars = self._bars, None
        if bars:
            bars.close(self._phases)
            _display.release()
