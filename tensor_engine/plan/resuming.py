"""Which work of a plan can be kept for another process, and under what name."""

from collections.abc import Sequence
from typing import Any

from tensor_engine.plan.actions import ReadData
from tensor_engine.plan.graph import walk
from tensor_engine.plan.operator import Operator
from tensor_engine.plan.physical import Plan
from tensor_engine.runtime import Fingerprints, NotFingerprintable

_BRIEF_SHARE = 128  # of the tasks' memory. Less is computed again sooner than it is kept.


def lasting_fingerprint(fingerprints: Fingerprints, roots: Sequence[Any], *more: Any) -> str | NotFingerprintable:
    """That of nodes or operators, by all that they are made from, and of `more`. Or else why there is none."""
    try:
        for each in walk(roots):  # from the leaves up, as a plan may be deeper than Python's stack
            fingerprints(each)
        return fingerprints(list(roots), *more)
    except NotFingerprintable as error:
        return NotFingerprintable(*error.args)


def is_brief(plan: Plan) -> bool:
    return all(each.nbytes <= plan.limits.pool // _BRIEF_SHARE for each in walk(plan.roots))


def pass_fingerprints(fingerprints: Fingerprints, plan: Plan) -> dict[Operator, str | NotFingerprintable]:
    """For each stage, the fingerprint of the pass that it is in."""
    found = ((each.stages, lasting_fingerprint(fingerprints, each.stages)) for each in plan.passes)
    return {stage: fingerprint for stages, fingerprint in found for stage in stages}


def resuming_lines(plan: Plan) -> list[str]:
    """For `explain`."""
    numbers: dict[str, list[str]] = {}
    for number, fingerprint in enumerate(pass_fingerprints(Fingerprints(), plan).values(), 1):
        numbers.setdefault(_verdict(fingerprint), []).append(str(number))
    inputs = (each.action.data for each in walk(plan.roots) if isinstance(each.action, ReadData))
    lines = [
        f"the input ({data.label}) {_verdict(data.origin)}"
        for data in inputs
        if isinstance(data.origin, NotFingerprintable)
    ]
    lines += (f"stage{'s' * (len(own) > 1)} {', '.join(own)} {text}" for text, own in numbers.items())
    return [f"resume: {line}" for line in dict.fromkeys(lines)]


def _verdict(fingerprint: str | NotFingerprintable) -> str:
    if isinstance(fingerprint, NotFingerprintable):
        return f"will be computed again, as there is no sure fingerprint of {fingerprint}"
    return "can be kept"
