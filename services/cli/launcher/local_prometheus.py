"""Configuration of the Prometheus server that `rangeline up --prometheus` runs."""

import json
from importlib.resources import files
from typing import Final

from rangeline.services.cli.launcher.programs import find_program
from rangeline.shared.files import write_atomically
from rangeline.shared.settings import Settings

PACKAGE: Final = "prometheus >=2.34"


def get_prometheus_url(settings: Settings) -> str:
    """Return the local server's URL. It binds to loopback, because it has no authentication."""
    return f"http://127.0.0.1:{settings.prometheus_port}"


def build_prometheus_command(settings: Settings, worker_count: int) -> list[str]:
    """Write the scrape configuration and alert rules, and return the server's command line."""
    directory = settings.home_directory / "prometheus"
    alerts = files("rangeline.deploy") / "prometheus" / "alerts.yml"
    write_atomically(directory / "alerts.yml", alerts.read_bytes())
    targets = [
        {"targets": [address], "labels": {"service": service}}
        for address, service in settings.get_metrics_addresses(worker_count).items()
    ]
    configuration = {
        "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [{"job_name": "rangeline", "static_configs": targets}],
    }
    text = json.dumps(configuration, indent=1)  # JSON is valid YAML
    write_atomically(directory / "prometheus.yml", text.encode())
    return [
        str(find_program("prometheus", PACKAGE)),
        f"--config.file={directory / 'prometheus.yml'}",
        f"--storage.tsdb.path={directory / 'data'}",
        "--storage.tsdb.retention.size=2GB",
        f"--web.listen-address={get_prometheus_url(settings).removeprefix('http://')}",
        "--log.level=warn",
        "--log.format=json",
    ]
