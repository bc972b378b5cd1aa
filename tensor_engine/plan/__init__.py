"""Planning: logical plans, the rules that improve them, and lowering to physical plans. Nothing here runs work."""

from tensor_engine.plan.actions import (
    Accumulate,
    Align,
    AppendInputs,
    Apply,
    BestByRow,
    Blockwise,
    Deliver,
    Evaluate,
    Fetch,
    FetchCells,
    FetchRows,
    FillTiles,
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
    Multiply,
    MultiplyInSemiring,
    Nothing,
    NumberRows,
    PanelProduct,
    PickRows,
    ReadData,
    Regroup,
    Repeat,
    Route,
    RowByRow,
    SampleProducts,
    Segments,
    SlabJoin,
    Sort,
    Spool,
    Spread,
    Stage,
)
from tensor_engine.plan.explain import explanation
from tensor_engine.plan.graph import walk
from tensor_engine.plan.join_costs import ROWS, JoinCosts
from tensor_engine.plan.nodes.background import Deferred, Tiled
from tensor_engine.plan.nodes.base import Empty, Node, Read
from tensor_engine.plan.nodes.choose import TopK, Within, Without
from tensor_engine.plan.nodes.contract import Factor, Masking, Pair, RowProduct, SampledProduct, Unfold
from tensor_engine.plan.nodes.elementwise import Step, StepKind, StepList
from tensor_engine.plan.nodes.fibres import AlongFibres
from tensor_engine.plan.nodes.points import Convert, Distinct, Input, LookUp, look_up
from tensor_engine.plan.nodes.reduce import reduction
from tensor_engine.plan.nodes.regroup import GroupReduce, relocation
from tensor_engine.plan.nodes.shape import (
    Filter,
    broadcast,
    concatenation,
    diagonal,
    flip,
    reshape,
    select,
    tile,
    transpose,
    unbroadcast,
)
from tensor_engine.plan.operator import Operator
from tensor_engine.plan.physical import Pass, Plan
from tensor_engine.plan.planner import SinkKind, make_plan
from tensor_engine.plan.resuming import is_brief, plan_origin, stage_origins
from tensor_engine.plan.sharing import Group, follows_its_input, scanned
