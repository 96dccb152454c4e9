"""Prometheus's own tool checks deploy/monitoring against what a server really reports."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import wait_until

yaml = pytest.importorskip("yaml")
pytestmark = [pytest.mark.host_only, pytest.mark.one_machine("only the leader counts events")]

MONITORING = Path(__file__).parents[2] / "deploy/monitoring"
ALERTS = MONITORING / "alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
QUERIES = [it["expr"].replace("$__rate_interval", "5m") for one in PANELS for it in one["targets"]]

# For each alert, a real series, what to replace in its name, and an hour that should fire it.
TROUBLES = {
    "WarrenDown": ("up", None, "0x60"),
    "WarrenNodeLost": ('warren_nodes{state="lost"', None, "1x60"),
    "WarrenRequestsFailing": (
        "warren_http_requests_total",
        (r'status="\d+', 'status="500'),
        "0+9x60",
    ),
    "WarrenSandboxesCrashing": (
        "warren_events_total",
        ('type="[^"]+', 'type="sandbox.crashed'),
        "0+1x60",
    ),
    "WarrenStoreFilling": ("warren_store_free_bytes", None, "1000x60"),
    "WarrenCheckpointDamaged": ("warren_store_damaged_layers", None, "1x60"),
    "WarrenMemoryNearlyReserved": ("warren_memory_reserved_bytes", None, "1e15x60"),
    "WarrenAdmissionBacklog": ('warren_admission_waiting{queue="launches"', None, "3x60"),
    "WarrenProjectStorageNearQuota": (
        'warren_project_storage_bytes{project="PROJECT"',
        None,
        "1e15x60",
    ),
    "WarrenWebhookFailing": ("warren_webhooks_failing", None, "1x60"),
}


def promtool(*arguments):
    program = shutil.which("promtool") or pytest.skip("NOT TESTED: there is no promtool on PATH")
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def case(series, firing):
    alerts = 'count by (alertname) (ALERTS{alertstate="firing"})'
    samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": alerts, "eval_time": "45m", "exp_samples": samples}],
    }


def test_the_rules_and_the_dashboard_fit_the_real_metrics(server, api, sandbox, tmp_path):
    quotas = {"sandboxes": 9, "memory_mib": 9000, "storage_mib": 9000}
    project = server.admin.patch(f"/v1/projects/{api.project}", quotas=quotas)["name"]

    def scrape():
        text = server.admin.request("GET", "/metrics").text
        return "warren_events_total" in text and text

    lines = wait_until(scrape, "an event has been counted").splitlines()
    real = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    assert real[f'warren_project_sandboxes{{project="{project}"}}'] == "1"
    used = set(re.findall(r"warren_\w+", str([*QUERIES, *(it["expr"] for it in RULES)])))
    assert used - {name.partition("{")[0] for name in real} == set()

    recorded = [{"record": f"panel:{n}", "expr": query} for n, query in enumerate(QUERIES)]
    panels = tmp_path / "panels.yaml"
    panels.write_text(yaml.dump({"groups": [{"name": "panels", "rules": recorded}]}))
    promtool("check", "rules", ALERTS, panels)

    assert [it["alert"] for it in RULES if it["annotations"]["action"]] == list(TROUBLES)
    # Only the names are real, since other tests may have left this server in trouble.
    healthy = {
        name: "1e12x60" if re.search("_free_|_capacity_|_quota_", name) else "0x60"
        for name in real
        if "_seconds" not in name
    }
    healthy['up{job="warren"}'] = "1x60"
    cases = [case(healthy, [])]
    for alert, (start, renaming, values) in TROUBLES.items():
        name = next(it for it in healthy if it.startswith(start.replace("PROJECT", project)))
        cases.append(
            case(healthy | {re.sub(*renaming, name) if renaming else name: values}, [alert])
        )
    tests = tmp_path / "tests.yaml"
    tests.write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": cases}))
    promtool("test", "rules", tests)
