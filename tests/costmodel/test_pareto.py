from hypothesis import given
from hypothesis import strategies as st

from rangeline.costmodel.pareto import find_pareto_front


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=12))
def test_front_matches_the_definition_of_dominance(points):
    expected = sorted(
        point
        for point in points
        if not any(
            other != point and tuple(map(min, other, point, strict=True)) == other
            for other in points
        )
    )
    assert find_pareto_front(points, key=tuple) == expected
    assert find_pareto_front(points, key=tuple, keep_ties=False) == sorted(set(expected))
