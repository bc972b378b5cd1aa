"""Deciding which stages of a plan can be kept for a later process to resume from, and under what fingerprint."""

from collections.abc import Sequence
from typing import Any

from tensor_engine.plan.actions import ReadData
from tensor_engine.plan.graph import walk
from tensor_engine.plan.operator import Operator
from tensor_engine.plan.physical import Plan
from tensor_engine.runtime import NO_ORIGIN, Fingerprints, Origin, TaskShare


def plan_origin(fingerprints: Fingerprints, roots: Sequence[Any], *more: Any) -> Origin:
    """Return the fingerprint by which a resumed program recognises the work of `roots`, which are nodes or operators.

    It covers all that they are made from, and `more`. If some part has no fingerprint, the `Origin` says why instead.
    """
    for each in walk(roots):  # This goes from the leaves up, as a plan may be deeper than Python's stack.
        if not (origin := fingerprints.origin(each)).fingerprint:
            return origin
    return fingerprints.origin(list(roots), *more)


def is_brief(plan: Plan) -> bool:
    return all(each.nbytes <= TaskShare.BRIEF_WORK.of(plan.limits.pool) for each in walk(plan.roots))


def stage_origins(fingerprints: Fingerprints, plan: Plan) -> dict[Operator, Origin]:
    """Return for each stage the fingerprint under which its work is kept for resuming. Stages of one pass share it."""
    found = ((each.stages, plan_origin(fingerprints, each.stages)) for each in plan.passes)
    return {stage: origin for stages, origin in found for stage in stages}


def resuming_lines(plan: Plan) -> list[str]:
    """Return the lines of `explain` that say which stages a resumed program can reuse, and if not, why."""
    numbers: dict[str, list[str]] = {}
    for number, origin in enumerate(stage_origins(Fingerprints(), plan).values(), 1):
        numbers.setdefault(_verdict(origin), []).append(str(number))
    inputs = (each.action.data for each in walk(plan.roots) if isinstance(each.action, ReadData))
    lost = (data for data in inputs if data.origin != NO_ORIGIN and not data.origin.fingerprint)
    lines = [f"the input ({data.label}) {_verdict(data.origin)}" for data in lost]
    lines += (f"stage{'s' * (len(own) > 1)} {', '.join(own)} {text}" for text, own in numbers.items())
    return [f"resume: {line}" for line in dict.fromkeys(lines)]


def _verdict(origin: Origin) -> str:
    if origin.fingerprint:
        return "can be kept"
    return f"will be computed again, as there is no sure fingerprint of {origin.reason}"
