"""Prometheus's own checker, and the queries that we ship."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.support.data import ROOT

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")

ALERTS = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60, **options)
    assert result.returncode == 0, result.stdout + result.stderr
