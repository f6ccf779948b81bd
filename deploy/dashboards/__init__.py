"""Grafana's dashboards, built with its SDK. `python -m rangeline.deploy.dashboards` writes them."""

import json

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from rangeline.deploy.dashboards.pipeline import build_pipeline_dashboard
from rangeline.deploy.dashboards.recognition import build_recognition_dashboard
from rangeline.deploy.dashboards.training import build_training_dashboard


def render_dashboards() -> dict[str, str]:
    """Return each dashboard's JSON, keyed by file name."""
    dashboards = {
        "pipeline.json": build_pipeline_dashboard(),
        "recognition.json": build_recognition_dashboard(),
        "training.json": build_training_dashboard(),
    }
    return {
        file_name: json.dumps(dashboard.build(), cls=JSONEncoder, indent=1) + "\n"
        for file_name, dashboard in dashboards.items()
    }
