from hypothesis import given
from hypothesis import strategies as st

from rangeline.training.search.pareto import find_pareto_trials
from rangeline.training.search.records import InferenceCost, TrialRecord


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 5))))
def test_front_has_exactly_the_non_dominated_trials(points):
    trials = [
        TrialRecord(
            number=number,
            state="complete",
            accuracy=accuracy,
            price=InferenceCost(latency_ms=1, energy_mj=cost, size_mb=1),
        )
        for number, (cost, accuracy) in enumerate(points)
    ]
    non_dominated = {
        (cost, accuracy)
        for cost, accuracy in points
        if not any(c <= cost and a >= accuracy and (c, a) != (cost, accuracy) for c, a in points)
    }
    assert [points[trial.number] for trial in find_pareto_trials(trials, "energy")] == sorted(
        non_dominated
    )
