"""The alert rules, tested with promtool, and their runbook links."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy" / "prometheus" / "alerts.yml"
ALERTS = [r for r in yaml.safe_load(RULES.read_text())["groups"][0]["rules"] if "alert" in r]
CASES = yaml.safe_load(Path(__file__).with_name("alert_cases.yml").read_text())


def run_promtool(*arguments):
    if not shutil.which("promtool") and not os.environ.get("CI"):
        pytest.skip("promtool is not on PATH; it comes with Prometheus, but not conda-forge's")
    completed = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr


def build_rule_test(alert, case):
    firing = f'ALERTS{{alertname="{alert}", alertstate="firing"}}'
    return {
        "interval": "1m",
        "input_series": [{"series": s, "values": values} for s, values in case["series"].items()],
        "promql_expr_test": [
            {
                "eval_time": f"{minute}m",
                "expr": f"sum without (alertname, alertstate, severity) ({firing})",
                "exp_samples": [{"labels": f"{{{labels}}}", "value": 1} for labels in expected],
            }
            for minute, expected in case["firing"].items()
        ],
    }


def test_promtool_accepts_the_configuration():
    run_promtool("check", "config", RULES.with_name("prometheus.yml"))


@pytest.mark.parametrize("alert", sorted({rule["alert"] for rule in ALERTS}))
def test_alert_fires_only_under_its_condition(alert, tmp_path):
    for case in CASES[alert]:
        assert {bool(expected) for expected in case["firing"].values()} == {True, False}
    tests = [build_rule_test(alert, case) for case in CASES[alert]]
    suite = {"rule_files": [str(RULES)], "evaluation_interval": "30s", "tests": tests}
    (tmp_path / "tests.yml").write_text(yaml.safe_dump(suite))
    run_promtool("test", "rules", tmp_path / "tests.yml")


def test_each_alert_links_to_its_runbook_entry():
    for rule in ALERTS:
        page, anchor = rule["annotations"]["runbook"].split("#")
        assert anchor == rule["alert"].lower()
        assert f"\n## {rule['alert']}\n" in (ROOT / page).read_text()
