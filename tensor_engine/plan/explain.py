"""Writing a physical plan as text, for `explain`."""

from tensor_engine.plan.actions import Accumulate, Deliver, Load, LoadSource
from tensor_engine.plan.graph import walk
from tensor_engine.plan.nodes.base import UNBOUNDED, Node
from tensor_engine.plan.operator import Operator
from tensor_engine.plan.physical import Plan
from tensor_engine.plan.planner import SinkKind, make_plan
from tensor_engine.plan.resuming import resuming_lines
from tensor_engine.runtime import Engine, connect, format_size

_SETTLED = (
    "Broadcast operands, such as the sums of rows, were computed first. That may take whole passes over their inputs,\n"
    "which are not shown or counted below.\n"
)


def _entries(operator: Operator) -> str:
    if operator.max_entries >= UNBOUNDED:
        return f"any number of {operator.action.unit}"
    return f"{'' if operator.is_exact else 'up to '}{operator.max_entries:,} {operator.action.unit}"


def _memory(stage: Operator) -> str:
    action = stage.action
    nbytes = action.nbytes if isinstance(action, Accumulate | Load | LoadSource) else 0
    return f", {format_size(nbytes)}" * bool(nbytes)


def describe(plan: Plan, resumes: bool = False) -> str:
    """Return a plan as text: each stage in turn, above the operators that feed it, and then a line of totals.

    With `resumes`, the text also says which stages a resumed program can reuse.
    """
    lines: list[str] = []
    numbers = {stage: number for number, stage in enumerate(plan.stages, 1)}
    for each in plan.passes:
        for stage in each.stages:
            beside = f", in the same pass as {numbers[each.stages[0]]}" * (stage is not each.stages[0])
            facts = "" if isinstance(stage.action, Deliver) else f"  [{_entries(stage)}{_memory(stage)}]"
            lines.append(f"{numbers[stage]}. {stage.label}{beside}{facts}")
            waiting = [(operator, 2) for operator in reversed(stage.inputs)]
            while waiting:
                operator, depth = waiting.pop()
                if operator.is_stage:
                    lines.append(f"{'  ' * depth}stage {numbers[operator]}")
                else:
                    lines.append(f"{'  ' * depth}{operator.label}  [{_entries(operator)}]")
                    waiting += [(below, depth + 1) for below in reversed(operator.inputs)]
    lines += resuming_lines(plan) if resumes else []
    nbytes = plan.scratch_bytes
    scratch = "none" if not nbytes else "unknown" if nbytes >= UNBOUNDED else f"up to {format_size(nbytes)}"
    return "\n".join([*lines, f"passes: {plan.pass_count}, sorts: {plan.sort_count}, scratch: {scratch}"])


def explanation(node: Node, engine: Engine) -> str:
    """Return the text of the plan that would read a node's entries in order, with the engine's present settings."""
    note = _SETTLED * any(each.is_settled for each in walk([node]))
    return note + describe(make_plan([node], SinkKind.ORDERED, connect(engine)), bool(engine._journal))
