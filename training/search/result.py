"""The full result of a search, from which its report is rendered."""

from dataclasses import dataclass

from rangeline.shared.models import StoredModel
from rangeline.training.search.config import SearchConfig
from rangeline.training.search.records import SearchSummary, TrialRecord


@dataclass(frozen=True, kw_only=True, slots=True)
class SearchResult:
    config: SearchConfig
    model: StoredModel
    summary: SearchSummary
    trials: list[TrialRecord]
    importances: dict[str, float]
    """Parameter importances in descending order, summing to 1. Empty with too few trials."""
