"""The executor: it runs a physical plan's stages in turn, and opens the operators that feed them."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

from tensor_engine.execute.background import TileScan
from tensor_engine.execute.blockwise import transform_of
from tensor_engine.execute.broadcast import SpreadScan
from tensor_engine.execute.chaining import Chained
from tensor_engine.execute.elementwise import Aligned
from tensor_engine.execute.fanout import Collector, fan_out
from tensor_engine.execute.fibres import MappedFibres
from tensor_engine.execute.flow import Flow
from tensor_engine.execute.join.join import Join, numbered
from tensor_engine.execute.join.routed import regroup, route
from tensor_engine.execute.loading import load_source, load_tensor
from tensor_engine.execute.pairs import match_pairs
from tensor_engine.execute.panels import load_panel
from tensor_engine.execute.row_product import multiply_by_panels, product_scan
from tensor_engine.execute.segments import Segmented
from tensor_engine.execute.selecting import Selected
from tensor_engine.execute.shared_pass import accumulation, branches_to
from tensor_engine.execute.sort.combine import run_bytes
from tensor_engine.execute.sort.merge import Merged
from tensor_engine.execute.sort.runs import RunMaker, RunWriter
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.execute.spool import reopened, spool_partitions, spool_target
from tensor_engine.execute.top_k import BestOfFibres, BestOfProduct
from tensor_engine.execute.within import MovedWithin
from tensor_engine.model import Combine, Schema
from tensor_engine.plan import (
    Accumulate,
    Align,
    AppendInputs,
    BestByRow,
    Blockwise,
    Deliver,
    FillTiles,
    Group,
    Ingest,
    Interleave,
    KeepBest,
    Load,
    LoadPanel,
    LoadSource,
    MapFibres,
    MatchPairs,
    MoveBox,
    MoveWithin,
    Nothing,
    NumberRows,
    Operator,
    PanelProduct,
    Pass,
    PickRows,
    Plan,
    ReadData,
    Regroup,
    Route,
    RowByRow,
    Segments,
    SlabJoin,
    Sort,
    Spool,
    Spread,
    Stage,
    is_brief,
    scanned,
    stage_origins,
)
from tensor_engine.plan.actions import Attach, CodeLabels, KeepTable, ReadChunks, ReadTable, RouteRows, RowsToEntries
from tensor_engine.runtime import (
    MIN_PARTITION,
    NO_ORIGIN,
    Job,
    Origin,
    Records,
    ScratchDir,
    Task,
    TaskShare,
    digest,
)
from tensor_engine.sources import require_visible
from tensor_engine.store import (
    LONGEST_SCAN,
    BlockList,
    Blocks,
    Mapped,
    Scan,
    Target,
    TensorData,
    cut,
    write_partitions,
)


class Executor:
    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self._plan = job, plan
        #: The result of each finished stage, and the scratch space that it lies in.
        self._results: dict[Operator, Any] = {}
        self._scratch: dict[Operator, ScratchDir] = {}
        self._scans: dict[TensorData, Scan] = {}
        self._has_read = False
        #: The number of entries in each of the input's partitions, if those had to be counted.
        self.input_lengths: list[int] | None = None

    def run(self, records: Records | None = None) -> list[Any]:
        """Run the plan's stages in turn, and return a list with a result for each of the plan's outputs.

        If the plan hands entries to the caller, its one result is those entries, ready to be read. If it makes tensors,
        each result is a pair of the written entries and their scratch folder. If the engine can resume after a crash,
        finished tasks are saved in the folder `records`, or else in one for this plan.
        """
        job = self.job
        job.watch(self._plan.watches)
        job.require(self._plan.need)
        if not job.shares_memory:
            require_visible(job, (file for source in self._plan.sources for file in source.files()))
        origins = self._origins_to_keep()
        with ExitStack() as stack:
            if job.journal and origins and not records:
                records = stack.enter_context(job.journal.work(digest(list(origins.values())))).records
            for each in self._plan.passes:
                with job.keeping(origins.get(each.stages[0], NO_ORIGIN), records):
                    self._run_pass(each)
        if isinstance(self._plan.roots[0].action, Deliver):
            return [self._results[self._plan.roots[0]]]
        return [(self._results[root], self._scratch[root]) for root in self._plan.roots]

    def close(self) -> None:
        """Free the memory and scratch space of all the stages' results, without waiting for the job to end."""
        self._results.clear()
        while self._scratch:
            self._scratch.popitem()[1].close()

    def _origins_to_keep(self) -> dict[Operator, Origin]:
        """Return a dict of the plan's stages whose finished tasks are saved for a restarted program to skip.

        Each has the fingerprint that identifies its work. The dict is empty if the engine does not resume, or if the
        plan is too brief to be worth it.
        """
        if not self.job.journal or is_brief(self._plan):
            return {}
        return {
            stage: origin
            for stage, origin in stage_origins(self.job.fingerprints, self._plan).items()
            if origin.fingerprint and not (stage.is_loaded or isinstance(stage.action, Deliver))
        }

    def _run_pass(self, each: Pass) -> None:
        self._has_read = False
        self._scratch |= {stage: self.job.new_scratch() for stage in each.stages}
        first, *others = each.stages
        shares = others or isinstance(first.action, Accumulate)
        self._results |= zip(each.stages, self._fan_out(each.stages) if shares else [self._stage(first)], strict=True)
        self.job.counts["passes"] += self._has_read
        for stage in () if isinstance(first.action, Deliver) else each.frees:
            del self._results[stage]
            self._scratch.pop(stage).close()

    def _operands(self, operator: Operator) -> list[Any]:
        return list(map(self._open, operator.inputs[1:]))

    def _open(self, operator: Operator) -> Any:
        """Return an operator's result, ready to be read. No work is done yet.

        It is a `Scan` of sorted entries, a `Flow` of entries in any order, a table, or an operand that is held in
        memory.
        """
        job, action, schema, inputs = self.job, operator.action, operator.schema, operator.inputs
        self._has_read |= (operator.is_stage or not inputs) and not operator.is_small
        match action:
            case Spool():
                return reopened(job, self._results[operator], operator.is_ordered)
            case Stage():
                return self._results[operator]
            case ReadData():
                if action.data not in self._scans:
                    self._scans[action.data] = action.data.scan(job)
                return self._scans[action.data]
            case Ingest():
                return Flow(partial(action.intake.partitions, job, schema, lift=action.lift), action.intake.count)
            case ReadTable():
                return action.table
            case ReadChunks():
                return action.footprint
            case Nothing():
                return BlockList(schema, ())
            case Blockwise():
                entries, transform = self._open(inputs[0]), transform_of(operator, self._operands(operator))
                if isinstance(entries, Scan) and action.keeps_keys:
                    return Mapped(entries, transform, schema)
                return Flow.of(entries).then(transform, action.growth)
            case Segments():
                transform = transform_of(inputs[0], self._operands(inputs[0]))
                return Segmented(self._open(inputs[0].inputs[0]), action.group, transform, action.combine, schema)
        opened = list(map(self._open, inputs))
        match action:
            case MoveBox():
                return Selected(opened[0], action.source, action.target)
            case MoveWithin():
                return MovedWithin(opened[0], action, schema)
            case KeepBest():
                return BestOfFibres(opened[0], action)
            case MapFibres():
                return MappedFibres(opened[0], action, schema)
            case Interleave() if action.overlap == 1:
                return Chained(schema, opened, action.starts)
            case Interleave():
                return Merged(schema, opened, None, action.overlap)
            case AppendInputs():
                return Flow.chained(list(map(Flow.of, opened)))
            case Align():
                return Aligned(schema, opened, action.fills)
            case Spread():
                return SpreadScan(action, opened[0], schema)
            case FillTiles():
                return TileScan(action, opened[0], opened[1:], schema)
            case MatchPairs():
                return match_pairs(job, action, *opened)
            case BestByRow() if opened[1]:
                return BestOfProduct(action, opened[0], opened[1], schema)
            case RowByRow():
                return product_scan(action, opened, schema)
            case NumberRows():
                return numbered(Flow.of(opened[0]))
            case Regroup():
                return regroup(action, opened[0], schema)
            case RowsToEntries():
                rows, count = opened[0].prepare(job)
                return Flow(partial(action.placer.entries, action.space, rows), count)
            case Attach():
                return opened[1].attached(action.arrow_schema)
            case PickRows():
                return Join(job, action.costs).rows(opened[0])
            case SlabJoin():
                join = Join(job, action.costs)
                return Flow(lambda _: join.sorted_partitions(job, opened[0], action), opened[0].count)
        raise NotImplementedError(f"{type(action).__name__} cannot be opened.")

    def _sorter(self, stage: Operator, combine: Combine | None, count: int | None, **options: Any) -> Sorter:
        readers = self._plan.readers[stage]
        if isinstance(stage.action, Sort):
            options |= {"ordered_within": stage.action.ordered_within, "groups": stage.action.groups}
        return Sorter(self.job, stage.schema, combine, count, scratch=self._scratch[stage], readers=readers, **options)

    def _spool_target(self, stage: Operator) -> Target:
        return spool_target(self.job, stage, self._plan.readers.get(stage), self._scratch[stage])

    def _stage(self, stage: Operator) -> Any:
        """Run one stage that shares its input with no other, such as a sort or a load, and return its result."""
        job, action, schema = self.job, stage.action, stage.schema
        if isinstance(action, LoadSource):
            return load_source(job, action)
        if isinstance(action, KeepTable | RouteRows | CodeLabels):
            return self._table_stage(stage, self._open(stage.inputs[0]))
        entries, source = self._open(stage.inputs[0]), stage.inputs[0].action
        if isinstance(action, Deliver):
            return entries
        flow = Flow.of(entries)
        match action:
            case Load():
                return load_tensor(job, action, entries, schema)
            case LoadPanel():
                return load_panel(job, action, entries)
            case PanelProduct():
                combine = action.product.semiring.aggregator(schema.columns[0].dtype).combine
                sorter = self._sorter(stage, combine, action.count * LONGEST_SCAN, capacity=LONGEST_SCAN)
                return multiply_by_panels(job, action, [entries, *self._operands(stage)], schema, sorter)
            case Sort():
                is_stored = action.groups > 0 and isinstance(stage.inputs[0].inputs[0].action, ReadData)
                is_plain = is_stored or (isinstance(source, Ingest) and source.intake.is_plain)
                sorter = self._sorter(stage, action.combine, flow.count, plain=is_plain)
                return sorter.sort(flow.partitions(sorter.run_length))
            case Route():
                job.counts["passes"] += 1
                flow, self.input_lengths = route(job, action, entries, self._scratch[stage])
                return flow
            case Spool():
                phase, target = "count" if isinstance(source, Ingest) else "write", self._spool_target(stage)
                lists = list(write_partitions(job, phase, spool_partitions(job, entries), schema, target, flow.count))
                if isinstance(source, Ingest):
                    self.input_lengths = [each.count for each in lists]
                return _joined(schema, lists)
        raise NotImplementedError(f"{type(action).__name__} cannot be run.")

    def _table_stage(self, stage: Operator, table: Any) -> Any:
        from tensor_engine.ingest.labelled_rows import CodedRows  # pyarrow is slow to load.
        from tensor_engine.ingest.placed_rows import PreparedTable

        match action := stage.action:
            case RouteRows():
                from tensor_engine.execute.join.sampling import RoutedRows

                self.job.counts["passes"] += 1
                return RoutedRows(self.job, action, table, self._operands(stage), self._scratch[stage])
            case CodeLabels():
                return CodedRows(self.job, self._scratch[stage], table, action.placer)
        return PreparedTable(table, self.job)

    def _fan_out(self, stages: Group) -> list[Any]:
        """Run several stages while reading their common input only once, and return the result of each."""
        job, shared = self.job, scanned(stages[0])
        entries, (root, growths, group) = self._open(shared), branches_to(stages, self._operands)
        count = Flow.of(entries).count
        accumulators = [stage.action for stage in stages if isinstance(stage.action, Accumulate)]
        # Accumulators and buffers share the part of a task's memory that a sort's run has. If they take more, the
        # task takes the place of several.
        share, dense = TaskShare.COLLECTED.of(job.memory), sum(action.nbytes for action in accumulators)
        buffers = len(stages) - len(accumulators)
        buffer = max(TaskShare.MIN_BUFFER.of(job.memory), (share - dense) // max(1, buffers))
        room = job.shares.reserved + max(0, dense + buffers * buffer - share)
        parallel = max(1, job.parallel * min(job.shares.threads, self._plan.limits.pool // room) // job.shares.threads)
        # Each task gives a whole accumulator, so tasks are few, and read many entries for its size.
        longest = max([LONGEST_SCAN * (1 if buffers else 2), *(16 * action.nbytes for action in accumulators)])
        tasks = parallel * -(-(count or longest) // (parallel * longest))
        length = max(MIN_PARTITION, -(-count // tasks) * 33 // 32) if count else longest

        if group > 1:
            partitions: Iterable[Blocks] = cut(entries, length, lambda key: key - key % group)
        else:
            partitions = Flow.of(entries).partitions(length)
        # Only a scan can be cut before its tasks run. Otherwise, their number is not known.
        known = 0
        if accumulators and isinstance(entries, Scan):
            known = len(partitions := list(partitions))

        starters: list[Callable[[Task], Collector]] = []
        finishers: list[Callable[[Iterable[BlockList]], Any]] = []
        for stage, growth in zip(stages, growths, strict=True):
            match action := stage.action:
                case Accumulate():
                    each = min(action.cells, length * growth)
                    sorter = self._sorter(stage, action.aggregator.combine, tasks * each, capacity=each)
                    whole = known if each == action.cells else 0
                    start, finish = accumulation(job, action, stage.schema, self._operands(stage), sorter, whole)
                    starters.append(start)
                    finishers.append(finish)
                case Sort():
                    capacity = min(buffer // run_bytes(stage.schema), LONGEST_SCAN)
                    sorter = self._sorter(stage, action.combine, count and count * growth, capacity=capacity)
                    starters.append(partial(RunWriter, sorter.run_maker()))
                    finishers.append(sorter.finish)
                case _:
                    capacity = max(1, buffer // stage.schema.entry_bytes)
                    maker = RunMaker(stage.schema, None, self._spool_target(stage), capacity, sorts=False)
                    starters.append(partial(RunWriter, maker))
                    finishers.append(partial(_joined, stage.schema))

        phase = (
            "sort"
            if any(isinstance(stage.action, Sort) for stage in stages)
            else "accumulate"
            if accumulators
            else "write"
        )
        work = partial(fan_out, root, starters, shared.schema.entry_bytes)
        found = list(job.map(phase, work, partitions, total=count, weigh=attrgetter("count"), room=room))
        return [finish(run for lists in found for run in lists.pop(0)) for finish in finishers]


def _joined(schema: Schema, lists: Iterable[BlockList]) -> BlockList:
    return BlockList(schema, [part for entries in lists for part in entries.parts])
