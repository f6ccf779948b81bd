"""The accuracy-cost Pareto front of a study.

It is separate from `records`, whose importers must not load the cost model.
"""

from collections.abc import Sequence

from rangeline.costmodel.pareto import find_pareto_front
from rangeline.training.requests import CostMetric
from rangeline.training.search.records import TrialRecord


def find_pareto_trials(trials: Sequence[TrialRecord], metric: CostMetric) -> list[TrialRecord]:
    """Return the complete trials that are non-dominated in accuracy and `metric`, cheapest first.

    Of several trials with equal accuracy and cost, only the first is returned.
    """
    objectives = {
        index: (trial.price.get_value(metric), -trial.accuracy)
        for index, trial in enumerate(trials)
        if trial.state == "complete" and trial.price and trial.accuracy is not None
    }
    front = find_pareto_front(objectives, objectives.__getitem__, keep_ties=False)
    return [trials[index] for index in front]
