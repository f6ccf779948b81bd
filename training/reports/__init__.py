"""Self-contained HTML reports of an evaluation or a search. Imports no torch."""

from rangeline.training.reports.evaluation import render_evaluation_report
from rangeline.training.reports.search import render_search_report

__all__ = ["render_evaluation_report", "render_search_report"]
