from pathlib import Path

from rangeline.deploy.dashboards import render_dashboards

for name, text in render_dashboards().items():
    (Path(__file__).parents[1] / "grafana" / "dashboards" / name).write_text(text)
