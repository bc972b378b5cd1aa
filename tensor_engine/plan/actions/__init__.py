"""The actions of the operators of a physical plan. Each is plain data, which the executor knows how to run."""

from tensor_engine.plan.actions.base import Action, Blockwise, Deliver, Stage
from tensor_engine.plan.actions.contract import (
    BestByRow,
    LoadPanel,
    MatchPairs,
    Multiply,
    MultiplyInSemiring,
    PanelProduct,
    RowByRow,
    SampleProducts,
)
from tensor_engine.plan.actions.elementwise import Align, Apply, Evaluate, Fetch, FetchCells, FetchRows, FillTiles
from tensor_engine.plan.actions.points import NumberRows, PickRows, Regroup, Route, SlabJoin
from tensor_engine.plan.actions.reduce import Accumulate, KeepBest, MapFibres, Segments
from tensor_engine.plan.actions.shape import AppendInputs, Interleave, MoveBox, MoveWithin, Repeat, Spread
from tensor_engine.plan.actions.storing import Ingest, Load, LoadSource, Nothing, ReadData, Sort, Spool
from tensor_engine.plan.actions.tables import (
    Attach,
    CodeLabels,
    KeepTable,
    ReadChunks,
    ReadTable,
    RouteRows,
    RowsToEntries,
)
