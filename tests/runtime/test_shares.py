"""The budget is divided in one module, and the manual's table agrees with that module."""

import ast
import re
from fractions import Fraction
from pathlib import Path

import pytest

import tensor_engine
from tensor_engine.runtime import shares

ROOT = Path(tensor_engine.__file__).parent
SHARES = {
    (group, name): share
    for group, members in vars(shares).items()
    if isinstance(members, type)
    for name, share in vars(members).items()
    if isinstance(share, shares.Share)
}


def is_budget(node):
    """Return whether an expression is an amount of memory, or is worked out from one without naming a share."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name.lstrip("_") in ("memory", "budget", "pool", "working", "holdable")
        case ast.BinOp(left=left, right=right):
            return is_budget(left) or is_budget(right)
        case ast.Call(func=ast.Name(id="int" | "min" | "max"), args=arguments):
            return any(map(is_budget, arguments))
        case ast.Call(func=ast.Attribute(attr="room")):
            return True
    return False


def has_fixed_factor(node):
    """Return whether an expression is a literal or a constant, or a multiple of one."""
    match node:
        case ast.Constant():
            return True
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name.isupper()
        case ast.Subscript(value=value):
            return has_fixed_factor(value)
        case ast.BinOp(left=left, op=ast.Mult() | ast.Pow() | ast.Div() | ast.LShift(), right=right):
            return has_fixed_factor(left) or has_fixed_factor(right)
    return False


def is_fraction(node):
    is_whole_number = isinstance(node, ast.Constant) and isinstance(node.value, int)
    return has_fixed_factor(node) and not is_whole_number and not isinstance(node, ast.BinOp)


def divides_a_budget(node):
    match node:
        case ast.BinOp(left=left, op=op, right=right) | ast.AugAssign(target=left, op=op, value=right):
            if isinstance(op, ast.Mult):
                return (is_budget(left) and is_fraction(right)) or (is_budget(right) and is_fraction(left))
            return isinstance(op, ast.FloorDiv | ast.Div | ast.RShift) and is_budget(left) and has_fixed_factor(right)
        case ast.Call(func=ast.Name(id="Share")):
            return True
    return False


def divisions(source):
    return [node for node in ast.walk(ast.parse(source)) if divides_a_budget(node)]


def test_only_the_module_of_shares_divides_a_budget():
    found = [
        f"{path.relative_to(ROOT)}, line {node.lineno}: {ast.unparse(node)}"
        for path in sorted(ROOT.rglob("*.py"))
        if path != Path(shares.__file__)
        for node in divisions(path.read_text())
    ]
    assert found == [], "Use a share from tensor_engine/runtime/shares.py, or add one there."


@pytest.mark.parametrize(
    "source",
    [
        "task.memory // 16",
        "job.budget // threads // 2**10",
        "self._memory * 3 // 4",
        "int(0.6 * limits.pool)",
        "memory * _RUN_SHARE",
        "engine.memory // _SHARES[0]",
        "job.memory // (16 * readers)",
        "max(memory, least) >> 3",
        "job.room(Lifetime.JOB) / 2",
        "memory //= 2",
        "Share(1, 3).of(memory)",
    ],
)
def test_each_way_to_divide_a_budget_is_found(source):
    assert divisions(source)


@pytest.mark.parametrize("source", ["TaskShare.BLOCK.of(task.memory) // 8", "scan.memory // schema.entry_bytes"])
def test_counting_the_items_that_fit_is_allowed(source):
    assert not divisions(source)


def test_every_share_is_used():
    source = "".join(path.read_text() for path in ROOT.rglob("*.py"))
    assert set(SHARES) == set(re.findall(r"\b(\w+Share)\.([A-Z_]+)\b", source))


def test_the_table_in_the_manual_has_every_share_and_the_right_sums():
    manual = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    listed = set()
    for group, terms, total in re.findall(r"(?m)^\| `(\w+Share)` \|[^|]*\|([^|]*)\|([^|]*)\|$", manual):
        added = Fraction()
        for times, name, fraction in re.findall(r"(?:(\d) \N{MULTIPLICATION SIGN} )?`(\w+)` (\d+/\d+)", terms):
            assert SHARES[group, name] == Fraction(fraction), name
            listed.add((group, name))
            added += int(times or 1) * Fraction(fraction)
        assert total.strip() == (f"{float(added):.0%}" if " + " in terms else ""), terms
    assert listed == set(SHARES)
