"""Explanations of a prediction, and their figure. Imports no torch."""

from rangeline.training.explanations.explainer import Explainer, Explanation
from rangeline.training.explanations.figure import save_explanation_figure

__all__ = ["Explainer", "Explanation", "save_explanation_figure"]
