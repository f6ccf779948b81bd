"""Rates, means and quantiles, computed from the difference between two scrapes."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

type Labels = frozenset[tuple[str, str]]
type Scrape = Mapping[str, Mapping[Labels, tuple[float, float]]]
"""Maps a sample's name and labels to its value and its timestamp in seconds."""


@dataclass(frozen=True, slots=True)
class MetricWindow:
    """Two scrapes. `matchers` select series by label, and an absent label equals ""."""

    before: Scrape
    after: Scrape

    @property
    def has_new_samples(self) -> bool:
        """Whether every instance that is up in both scrapes has a later timestamp in `after`."""
        before_s, after_s = _get_scrape_times(self.before), _get_scrape_times(self.after)
        return all(after_s[instance] > before_s[instance] for instance in {*before_s} & {*after_s})

    def get_values(self, name: str, **matchers: str) -> list[float]:
        """Return the latest value of each matching series, omitting NaN."""
        samples = _select_samples(self.after, name, matchers)
        return [value for _, value, _ in samples if not math.isnan(value)]

    def get_label_values(self, name: str, label: str) -> set[str]:
        return {dict(labels).get(label, "") for labels in self.after.get(name, ())}

    def compute_rate(self, counter: str, **matchers: str) -> float:
        """Return the increase of `counter` per second, summed over the matching series."""
        return sum(rate for _, rate in self.iterate_rates(counter, **matchers))

    def iterate_rates(
        self, counter: str, **matchers: str
    ) -> Iterator[tuple[dict[str, str], float]]:
        """Yield the labels and increase per second of each matching series of `counter`.

        Instances that were down in `before` are omitted. A decrease is treated as a counter reset.
        """
        start_times_s = _get_scrape_times(self.before)
        for labels, value, time_s in _select_samples(self.after, counter, matchers):
            if (elapsed_s := time_s - start_times_s.get(labels["instance"], time_s)) > 0:
                previous, _ = self.before.get(counter, {}).get(frozenset(labels.items()), (0, 0))
                was_reset = value < previous
                yield labels, (value if was_reset else value - previous) / elapsed_s

    def compute_mean(self, histogram: str, **matchers: str) -> float | None:
        """Return the mean of the observations in the window, or None if there are none."""
        count_rate = self.compute_rate(f"{histogram}_count", **matchers)
        sum_rate = self.compute_rate(f"{histogram}_sum", **matchers)
        return sum_rate / count_rate if count_rate else None

    def compute_quantile(self, quantile: float, histogram: str, **matchers: str) -> float | None:
        """Return the `quantile` (0 to 1) of the observations in the window, or None if empty.

        Like PromQL's `histogram_quantile`, this interpolates linearly within a bucket, and returns
        the last finite bound for a quantile above it.
        """
        cumulative_rates: dict[float, float] = defaultdict(float)
        for labels, rate in self.iterate_rates(f"{histogram}_bucket", **matchers):
            cumulative_rates[float(labels["le"])] += rate
        if not (rank := quantile * cumulative_rates[math.inf]):
            return None
        lower_bound = lower_rate = 0.0
        for upper_bound, upper_rate in sorted(cumulative_rates.items())[:-1]:
            if upper_rate >= rank:
                width = upper_bound - lower_bound
                return lower_bound + width * (rank - lower_rate) / (upper_rate - lower_rate)
            lower_bound, lower_rate = upper_bound, upper_rate
        return lower_bound


def iterate_windows(scrapes: Iterable[Scrape], interval_count: int) -> Iterator[MetricWindow]:
    """Yield, for each scrape, a sliding window over the last `interval_count` scrape intervals.

    A window is extended until it includes new samples, because Prometheus repeats a sample until
    its next scrape, which by default is a minute later.
    """
    history = deque[Scrape]()
    for latest in scrapes:
        history.append(latest)
        while len(history) > interval_count + 1 and (
            history[0] == history[1] or MetricWindow(history[1], latest).has_new_samples
        ):
            history.popleft()
        yield MetricWindow(history[0], latest)


def _get_scrape_times(scrape: Scrape) -> dict[str, float]:
    """Return the timestamp, in seconds, of each instance that is up."""
    samples = _select_samples(scrape, "up", {})
    return {labels["instance"]: time_s for labels, is_up, time_s in samples if is_up}


def _select_samples(
    scrape: Scrape, name: str, matchers: Mapping[str, str]
) -> Iterator[tuple[dict[str, str], float, float]]:
    """Yield the labels, value and timestamp of each sample of `name` that `matchers` select."""
    for label_pairs, (value, time_s) in scrape.get(name, {}).items():
        labels = dict(label_pairs)
        if all(labels.get(label, "") == expected for label, expected in matchers.items()):
            yield labels, value, time_s
