"""The planner, which turns a logical plan into the physical plan that runs it."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import partial
from operator import attrgetter

from tensor_engine.plan.actions import Accumulate, Deliver, Spool
from tensor_engine.plan.graph import walk
from tensor_engine.plan.limits import Limits
from tensor_engine.plan.lowering.context import Lowering
from tensor_engine.plan.lowering.dispatch import lower
from tensor_engine.plan.nodes.base import Node, Read
from tensor_engine.plan.operator import Operator
from tensor_engine.plan.physical import Plan, need_size
from tensor_engine.plan.rules.fuse import fuse_elementwise
from tensor_engine.plan.rules.masks import find_masks
from tensor_engine.plan.rules.orders import cheapest_plan
from tensor_engine.plan.rules.slices import push_slices
from tensor_engine.plan.rules.transposes import lift_transposes
from tensor_engine.runtime import MinMemory, Scheduler, Watch


class SinkKind(Enum):
    """How the result of a plan is consumed, which decides whether it must be sorted or stored."""

    ORDERED = auto()  # A consumer takes them in order.
    UNORDERED = auto()  # A consumer takes them in any order.
    VECTOR = auto()  # An array takes them in any order, and can also take the parts of a sum and add them up itself.
    KEPT = auto()  # They become tensors in memory or scratch space.


def optimize(roots: Sequence[Node], loadable: int) -> Sequence[Node]:
    """Rewrite a logical plan by pushing slices down, fusing elementwise steps and moving transposes up.

    Return the new roots. An operand of up to `loadable` bytes can be held whole.
    """
    roots = fuse_elementwise(push_slices(roots))
    lifted = lift_transposes(roots, loadable)
    return roots if lifted is roots else fuse_elementwise(lifted)


def _finish(context: Lowering, entries: Operator, sink: SinkKind) -> Operator:
    if sink is SinkKind.VECTOR and isinstance(entries.action, Accumulate):
        entries.action.may_stay_apart = context.limits.shares_memory
    entries = entries if sink in (SinkKind.UNORDERED, SinkKind.VECTOR) else context.in_order(entries)
    if sink is not SinkKind.KEPT:
        return Operator(Deliver(), "result", [entries])
    spool = context.spooled(entries)
    assert isinstance(spool.action, Spool)
    spool.action.is_result, spool.label = True, "result"
    return spool


def make_plan(roots: Sequence[Node], sink: SinkKind, scheduler: Scheduler, need: MinMemory | None = None) -> Plan:
    """Return the physical plan for `roots`, or raise `BudgetError` if none fits.

    `need` is the memory that the sink needs in each task. The `scheduler` may be left with fewer threads.
    """
    watches = list(dict.fromkeys(watch for node in walk(roots) for watch in node.watches))
    choose = partial(cheapest_plan, find_masks(roots), partial(_plan, sink, scheduler, need or MinMemory(), watches))
    plan = choose()
    return choose() if plan.needs_long_batches and scheduler.allow_long_batches() else plan


def _plan(
    sink: SinkKind, scheduler: Scheduler, extra: MinMemory, watches: Sequence[Watch], roots: Sequence[Node]
) -> Plan:
    """Optimize and lower `roots` to a physical plan, trying again with tighter limits until it fits the budget.

    `extra` is the memory that the sink needs in each task. It is already decided in which axis order each stored tensor
    is read.
    """
    # Any plan needs at least this, and knowing it saves most plans a second attempt.
    reads = (node.data.need for node in walk(roots) if isinstance(node, Read))
    limits = Limits.of(scheduler, need := extra + max(reads, key=attrgetter("nbytes"), default=MinMemory()))
    roots, load_limit = optimize(roots, limits.loadable), limits.loadable
    # What the plan needs of each task leaves less to work with, which may call for other strategies. So may operands
    # that fit one by one but not together. Each attempt has tighter limits than the last, so this ends.
    while True:
        context = Lowering(limits, load_limit := min(load_limit, limits.loadable))
        plan = Plan(context, [_finish(context, entries, sink) for entries in lower(context, roots)], watches)
        if need_size(plan.need + extra) > need_size(need):
            limits = Limits.of(scheduler, need := plan.need + extra)
        elif plan.loaded_bytes > limits.loadable and load_limit:
            load_limit = min(load_limit // 2, plan.largest_load - 1)
        else:
            plan.need = need
            return plan
