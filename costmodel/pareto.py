"""The Pareto front of a set of points."""

import operator
from collections.abc import Callable, Iterable


def find_pareto_front[T](
    items: Iterable[T], key: Callable[[T], tuple[float, ...]], *, keep_ties: bool = True
) -> list[T]:
    """Return the non-dominated `items` in ascending order of `key`.

    `key` returns the objectives of an item, all of which are minimised. Of several items with
    equal objectives, only the first is returned unless `keep_ties` is true.
    """
    front: list[T] = []
    front_points: list[tuple[float, ...]] = []
    for item in sorted(items, key=key):
        point = key(item)
        is_dominated = any(
            all(map(operator.le, other, point, strict=True)) and not (keep_ties and other == point)
            for other in front_points
        )
        if not is_dominated:
            front.append(item)
            front_points.append(point)
    return front
