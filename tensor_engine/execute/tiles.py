"""Running tile programs: feeding them stored or decoded blocks, and taking blocks out of them."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, Generic, TypeVar

import numpy as np

from tensor_engine.kernels import FRAME, LazyModule, address_of, slots
from tensor_engine.model import (
    MAX_TILES,
    Array,
    Block,
    Tile,
    TileProgram,
    Untraceable,
    concatenate,
    fits_a_tile,
    for_loop,
)
from tensor_engine.runtime import Task, TaskShare
from tensor_engine.store import Packed, PackedChunks, PackedFiles, Scan, Transform, new_cursor, new_spare, unpack_into

Receiver = TypeVar("Receiver")

_OUTPUT_LENGTH = 2**19  # Outputs of fewer entries would leave more of the time to Python.
_kernels = LazyModule("tensor_engine.kernels.tiles")


class Traceable(ABC):
    """A transform of blocks that can also be fused with others into a tile program.

    Such a program runs compiled steps on *tiles*, which are short arrays that stay in the processor's cache.
    """

    @abstractmethod
    def trace(self, task: Task, block: Block) -> Block:
        """Record this transform as steps of a compiled tile program, and return the block that stands for its result.

        `block` holds the program's placeholders, and no data. `Untraceable` is raised if the transform cannot be
        recorded.
        """

    def long_batch(self, task: Task) -> int:
        """Return the length of the blocks that `on_arrays` takes best, or 0 if those of any scan will do."""
        return 0

    @abstractmethod
    def on_arrays(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        """Apply the transform to ordinary blocks of NumPy arrays, and yield the resulting blocks."""

    def __call__(self, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
        return self.on_arrays(task, blocks)


def on_arrays(transform: Transform, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    return transform.on_arrays(task, blocks) if isinstance(transform, Traceable) else transform(task, blocks)


def _copying_table(program: TileProgram, tiles: Sequence[Any]) -> Array:
    """Return the table that tells compiled code how to copy entries between a program's `tiles` and arrays.

    A tile is a small buffer. Each has a row of ``(array address, tile address, item size)``. The caller fills in the
    first, which is 0 here.
    """
    return np.array([(0, program.address(tile), tile.itemsize) for tile in tiles], np.int64)


class _Output(Generic[Receiver]):
    """One output of a chain of compiled steps: the arrays that collect its entries, and the `receiver` they are for."""

    def __init__(self, program: TileProgram, tiles: Sequence[Tile], receiver: Receiver) -> None:
        self.receiver, self._tile_length = receiver, program.length
        self._forms = [(tile.row, tile.dtype) for tile in tiles]
        self.entry_bytes = sum(tile.itemsize for tile in tiles)
        self.table, self.counts = _copying_table(program, tiles), np.zeros(2, np.int64)
        self._arrays: list[Array] = []

    def make_room(self, length: int) -> None:
        if not self._arrays:
            self._arrays = [np.empty((length, *row), dtype) for row, dtype in self._forms]
            self.table[:, 0] = list(map(address_of, self._arrays))
            self.counts[1] = length - self._tile_length

    def take(self) -> Block:
        block, self._arrays = Block(*self._arrays)[: self.counts.item(0)], []
        self.counts[0] = 0
        return block


class TileRunner(Generic[Receiver]):
    """Records operations on blocks as a chain of compiled steps, and runs it on a few entries at a time in one task.

    The input blocks must have the types of `example`. The results come as ``(receiver, block)``, where `receiver` is
    the tag that was given to `output` for that result.
    """

    def __init__(self, task: Task, example: Block) -> None:
        # The tiles take up to half of the room for a batch, and the outputs take the rest.
        self._task, self._program = task, TileProgram(min(FRAME, task.batch(2 * 8 * MAX_TILES)))
        self._count, self._is_full, self._cursor = np.zeros(1, np.int64), np.zeros(1, np.int64), new_cursor()
        self._outputs: list[_Output[Receiver]] = []
        self._inputs = [self._program.new_tile(array.dtype, self._count) for array in example.arrays]
        self._arrays = _copying_table(self._program, self._inputs)
        self._runs: dict[bool, Callable[[], None]] = {}

    @classmethod
    def traced(
        cls, task: Task, example: Block, trace: Callable[["TileRunner[Receiver]", Block], None]
    ) -> "TileRunner[Receiver] | None":
        """Return a runner of the compiled steps that ``trace(runner, block)`` records, for blocks like `example`.

        Return None if compiled steps cannot take such blocks, or would only copy them.
        """
        if len(example.arrays) != 2 or not all(each.ndim == 1 and fits_a_tile(each.dtype) for each in example.arrays):
            return None
        runner = cls(task, example)
        with runner.attempt():
            trace(runner, Block(*runner._inputs))  # type: ignore[arg-type]
        return runner if len(runner._program.steps) > len(runner._outputs) else None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Try recording compiled steps and outputs in the body of a ``with`` statement.

        If the body raises any exception, what it recorded is removed and the exception is suppressed.
        """
        count, is_done = len(self._outputs), False
        with self._program.attempt():
            yield
            is_done = True
        if not is_done:
            del self._outputs[count:]

    def output(self, block: Block, receiver: Receiver) -> None:
        """Record a step that collects the results which `block`, a block of placeholders, stands for.

        Running the steps later yields the collected blocks paired with `receiver`, a tag of the caller's choice. Raise
        `Untraceable` unless all of the block's arrays are placeholders of the same length.
        """
        tiles: Any = block.arrays
        if not all(isinstance(tile, Tile) and tile.count is tiles[0].count for tile in tiles):
            raise Untraceable
        self._outputs.append(output := _Output(self._program, tiles, receiver))
        arguments = tiles[0].count, output.counts, output.table, len(tiles), self._is_full
        self._program.steps.append(self._program.step_of(_kernels.append, *arguments))

    def _unpacking_step(self) -> list[int]:
        unpack_into(self._cursor, Block(*(tile.memory for tile in self._inputs)))
        return self._program.step_of(_kernels.unpack_next, self._count, self._cursor, new_spare())

    def _run_steps(self, is_packed: bool) -> Callable[[], None]:
        """Return a function that runs the recorded steps until the input ends or an output is full.

        They follow a step that loads the next few entries, by unpacking them if `is_packed`, or by copying.
        """
        if is_packed not in self._runs:
            program, copying = self._program, (self._count, self._cursor, self._program.length, self._arrays, 2)
            first = self._unpacking_step() if is_packed else program.step_of(_kernels.copy_next, *copying)
            steps = np.array([first, *program.steps], np.int64)
            self._runs[is_packed] = _kernels.run.bound(steps, len(steps), self._count, self._is_full)
        return self._runs[is_packed]

    def run(self, entries: Block | Packed) -> Iterator[tuple[Receiver, Block]]:
        """Run the compiled steps on some entries, and yield ``(receiver, block)`` whenever an output is full."""
        run_steps = self._run_steps(isinstance(entries, Packed))
        if isinstance(entries, Packed):
            entries.load(self._cursor)
        else:
            entries = Block(*map(for_loop, entries.arrays))
            self._cursor[slots.DONE], self._cursor[slots.TOTAL] = 0, len(entries)
            self._arrays[:, 0] = list(map(address_of, entries.arrays))
        entry_bytes = max(1, sum(output.entry_bytes for output in self._outputs))
        length = min(_OUTPUT_LENGTH, TaskShare.BATCH.of(self._task.memory) // (4 * entry_bytes))
        self._is_full[0] = True
        while self._is_full.item():
            self._task.checkpoint()
            for output in self._outputs:
                output.make_room(max(length, self._program.length))
            self._is_full[0] = False
            run_steps()
            if self._count.item() < 0 and isinstance(entries, Packed):
                raise entries.damage()
            for output in self._outputs:
                if output.counts.item(0) > output.counts.item(1):
                    yield output.receiver, output.take()

    @property
    def receivers(self) -> list[Receiver]:
        return [output.receiver for output in self._outputs]

    def read(self, scan: Scan, divisor: int = 0) -> Iterator[tuple[Receiver, Block]]:
        """Run the compiled steps on all of a scan, and yield ``(receiver, block)`` whenever an output is full.

        Compressed entries are unpacked straight into the steps' small buffers if those are long enough. With a
        `divisor`, they may be taken in the order of `by_remainder`. The outputs are then sorted by key again, so
        they must have only a few entries for each frame and each quotient.
        """
        for entries in scan.read_packed(self._task) if self._program.length == FRAME else scan.read(self._task):
            if divisor and isinstance(entries, PackedFiles):
                continue  # Only blocks that are in memory together can be reordered, and those follow.
            if divisor and isinstance(entries, PackedChunks) and (moved := entries.by_remainder(divisor, scan.schema)):
                yield from self.finish()
                yield from self._sorted([*self.run(moved), *self.finish()])
                del moved
            else:
                yield from self.run(entries)
            del entries  # Its memory is free for the next.

    def _sorted(self, results: list[tuple[Receiver, Block]]) -> Iterator[tuple[Receiver, Block]]:
        """Join the blocks that each receiver has among `results`, and yield them as one block, sorted by key."""
        for receiver in self.receivers:
            if blocks := [block for each, block in results if each is receiver]:
                block = concatenate(blocks)
                yield receiver, block.take(block.keys.argsort(kind="stable"))

    def finish(self) -> Iterator[tuple[Receiver, Block]]:
        """Yield ``(receiver, block)`` for each output that still holds entries, as after the last input."""
        return ((output.receiver, output.take()) for output in self._outputs if output.counts[0])


def transformed(task: Task, transforms: Sequence[Transform], entries: Scan | Iterator[Block]) -> Iterator[Block]:
    """Pass entries through each of `transforms` in turn, and yield the resulting blocks.

    As many of the first transforms as possible are fused into one chain of compiled steps, which takes a few entries at
    a time.
    """
    rest = list(transforms)

    def trace(runner: TileRunner[None], block: Block) -> None:
        while rest and isinstance(first := rest[0], Traceable):
            count = len(rest)
            with runner.attempt():
                block = first.trace(task, block)
                del rest[0]
            if len(rest) == count:
                break
        runner.output(block, None)

    if isinstance(entries, Scan):
        runner = TileRunner.traced(task, entries.schema.empty(), trace)
        length = transforms[0].long_batch(task) if transforms and isinstance(transforms[0], Traceable) else 0
        outputs = runner and runner.read(entries)
        blocks = entries.read_long(task, length) if length else entries.read(task)
    elif (example := next(entries, None)) is None:
        return
    else:
        runner, blocks = TileRunner.traced(task, example, trace), itertools.chain(iter([example]), entries)
        outputs = runner and itertools.chain.from_iterable(map(runner.run, blocks))
        del example
    if runner and outputs:
        blocks = _blocks_of(runner, outputs)
    else:
        rest = list(transforms)
    for transform in rest:
        blocks = filter(len, on_arrays(transform, task, blocks))
    yield from blocks


def _blocks_of(runner: TileRunner[None], outputs: Iterator[tuple[None, Block]]) -> Iterator[Block]:
    yield from map(itemgetter(1), outputs)
    yield from map(itemgetter(1), runner.finish())
