"""Plans for sorts that are too large to run here."""

import pytest

import tensor_engine as te
from benchmarks.planner import plan


@pytest.mark.parametrize("count", [10**10, 10**12])
@pytest.mark.parametrize("workers", [10, 1000])
def test_large_plans_stay_workable(count, workers):
    found = plan(count, workers, 4, 8 * 2**30)
    assert found.passes <= 2 and found.in_flight == 8 * workers
    assert found.manifest < 1000 and found.driver < 200 * 2**20


@pytest.mark.parametrize("workers", [10, 1000])
def test_requests_carry_megabytes(workers):
    assert plan(10**11, workers, 4, 8 * 2**30).requests < 3e6


def test_a_plan_that_the_driver_cannot_hold_is_refused_with_advice_that_works():
    with pytest.raises(te.BudgetError, match="keeping track") as caught:
        plan(10**12, 10, 4, 2**29)
    advice = te.Engine(memory=str(caught.value).split("memory= of ")[1].removesuffix(" or more.")).memory
    assert plan(10**12, 10, 4, advice).driver < advice
