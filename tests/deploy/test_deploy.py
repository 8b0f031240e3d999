"""The Kubernetes manifests, the systemd unit, the alerts and the Grafana dashboard."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import closing, suppress

import httpx
import kubernetes_validate
import pytest
import yaml

from tests.support.processes import Process, find_free_ports, find_program
from tests.support.sample_images import make_noise_image
from tests.support.service import CAPTIOND_PATH, ROOT, build_environment, run_command, wait_until

DEPLOY_DIRECTORY = ROOT / "deploy"
ALERT_RULES = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/alerts.yml").read_text())["groups"][0][
    "rules"
]

# 90 minutes of a healthy service under load, in promtool's series notation.
HEALTHY_SERIES = {
    'up{job="captiond"}': "1x90",
    'captiond_dependency_up{dependency="storage"}': "1x90",
    'captiond_dependency_up{dependency="broker"}': "1x90",
    'captiond_backlog_items{model="m"}': "500x90",
    'captiond_backlog_age_seconds{model="m"}': "0+60x90",
    'captiond_warm_workers{model="m"}': "1x90",
    'captiond_workers{role="io"}': "1x90",
    "captiond_beat_age_seconds": "4x90",
    "captiond_sweep_age_seconds": "9x90",
    'captiond_items_total{model="m",status="succeeded"}': "0+200x90",
    'captiond_items_total{model="m",status="failed"}': "0x90",
    "captiond_lost_leases_total": "7x90",
    "captiond_webhooks_given_up_total": "3x90",
    'captiond_request_errors_total{code="internal_error"}': "1x90",
}
# For each alert: a substring of the series to override, and its failing values.
FAILURE_SCENARIOS = {
    "CaptiondDown": ("job=", "0x90"),
    "CaptiondStorageDown": ("storage", "0x90"),
    "CaptiondBrokerDown": ("broker", "0x90"),
    "CaptiondNoModelWorker": ("warm_workers", "0x90"),
    "CaptiondNoIoWorker": ('role="io"', "0x90"),
    "CaptiondBeatStopped": ("beat_age", "0+60x90"),
    "CaptiondBacklogStalled": ("succeeded", "200x90"),
    "CaptiondBacklogOld": ("backlog_age", "90000x90"),
    "CaptiondWorkersCrashing": ("lost_leases", "0+1x90"),
    "CaptiondItemsFailing": ("failed", "0+300x90"),
    "CaptiondWebhooksGivenUp": ("given_up", "3x80 4x9"),
    "CaptiondServerErrors": ("internal_error", "1x80 2x9"),
}


def build_manifests():
    output = subprocess.check_output(
        [find_program("kustomize"), "build", DEPLOY_DIRECTORY / "kubernetes"]
    )
    return list(yaml.safe_load_all(output))


def test_every_alert_has_a_documented_remediation():
    markdown = (ROOT / "docs/operations.md").read_text()
    assert re.findall(r"^\| `(Captiond\w+)` \| \S", markdown, re.M) == [
        rule["alert"] for rule in ALERT_RULES
    ]


def test_systemd_unit_command_serves_and_stops_cleanly(tmp_path, tiny_model):
    unit_text = (
        (DEPLOY_DIRECTORY / "systemd/captiond@.service")
        .read_text()
        .replace("/var/", f"{tmp_path}/")
    )
    _, *arguments = shlex.split(
        re.search(r"^ExecStart=(.*)", unit_text, re.M)[1].replace("%i", "serve")
    )
    env = build_environment(model=tiny_model, port=0) | {"JOURNAL_STREAM": "8:1"}
    env |= re.findall(r"^Environment=(\w+)=(.*)", unit_text, re.M)
    with closing(
        Process([CAPTIOND_PATH, *arguments], log_file=tmp_path / "log", env=env)
    ) as service:
        service.start()
        wait_until(lambda: "The model is warm" in service.read_log())
        assert service.stop() == 0
    assert (tmp_path / "lib/captiond/admin-key").read_text().strip() not in service.read_log()
    assert list((tmp_path / "cache/captiond/captiond").iterdir())


@pytest.mark.heavy
def test_manifests_are_valid_and_their_commands_parse():
    manifests = build_manifests()
    deployments = {
        manifest["metadata"]["name"]: manifest
        for manifest in manifests
        if manifest["kind"] == "Deployment"
    }
    autoscaled_names = [
        manifest["spec"]["scaleTargetRef"]["name"]
        for manifest in manifests
        if manifest["kind"] == "ScaledObject"
    ]
    for manifest in manifests:
        if manifest["kind"] != "ScaledObject":  # a KEDA custom resource, with no built-in schema
            kubernetes_validate.validate(
                manifest, kubernetes_validate.latest_version(), strict=True
            )
    assert sorted(autoscaled_names) == ["io-worker", "model-worker"]
    assert not any("replicas" in deployments[name]["spec"] for name in autoscaled_names)
    for deployment in deployments.values():
        pod_spec = deployment["spec"]["template"]["spec"]
        assert (pod_spec["enableServiceLinks"], pod_spec["securityContext"]["runAsNonRoot"]) == (
            False,
            True,
        )
        for container in pod_spec["containers"] + pod_spec.get("initContainers", []):
            assert container["image"].startswith("registry.example.com/captiond:")
            # The command validates the settings only after its arguments have parsed.
            result = run_command(*container["command"][1:], threads=0)
            assert result.stderr.startswith("Error: CAPTIOND_THREADS")


@pytest.mark.heavy
def test_each_alert_fires_only_in_its_failure_scenario(tmp_path):
    def build_scenario(alert=None, series_substring=None, failing_values=None):
        series = [
            {
                "series": name,
                "values": failing_values
                if series_substring and series_substring in name
                else healthy_values,
            }
            for name, healthy_values in HEALTHY_SERIES.items()
        ]
        expected_samples = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        expression_test = {"expr": query, "eval_time": "90m", "exp_samples": expected_samples}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [expression_test]}

    scenarios = [
        build_scenario(),
        *(build_scenario(rule["alert"], *FAILURE_SCENARIOS[rule["alert"]]) for rule in ALERT_RULES),
    ]
    test_file = tmp_path / "tests.yml"
    test_file.write_text(
        json.dumps(
            {"rule_files": [str(DEPLOY_DIRECTORY / "prometheus/alerts.yml")], "tests": scenarios}
        )
    )
    subprocess.run([find_program("promtool"), "test", "rules", test_file], check=True)


@pytest.mark.heavy
def test_prometheus_scrapes_service_and_every_query_returns_data(create_service, tmp_path, origin):
    service = create_service(faults="stub_inference", metrics_token="reader").start()
    service.run_job([origin.add_route(make_noise_image(0)), "x"], webhook_url=origin.add_route(200))
    lint_command = [find_program("promtool"), "check", "metrics"]
    subprocess.run(lint_command, input=service.http.get("/metrics").content, check=True)

    config_directory = shutil.copytree(DEPLOY_DIRECTORY / "prometheus", tmp_path / "prometheus")
    config_text = (config_directory / "prometheus.yml").read_text().replace("15s", "1s")
    (config_directory / "prometheus.yml").write_text(
        config_text.replace("127.0.0.1:8000", service.url[7:])
    )
    (config_directory / "captiond-token").write_text("reader")
    dashboard = json.loads((DEPLOY_DIRECTORY / "grafana/captiond.json").read_text())
    queries = [
        *(
            target["expr"].replace("$__rate_interval", "1m")
            for panel in dashboard["panels"]
            for target in panel["targets"]
        ),
        *(
            trigger["metadata"]["query"]
            for manifest in build_manifests()
            for trigger in manifest["spec"].get("triggers", [])
        ),
        *(name.replace('model="m"', 'model!=""') for name in HEALTHY_SERIES),
    ]
    [port] = find_free_ports(1)

    def run_query(query):
        url = f"http://127.0.0.1:{port}/api/v1/query"
        with suppress(httpx.HTTPError):
            response = httpx.get(url, params={"query": query}, trust_env=False).raise_for_status()
            return response.json()["data"]["result"]
        return None

    command = [find_program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with closing(
        Process(command, log_file=tmp_path / "prometheus.log", cwd=config_directory).start()
    ):
        wait_until(lambda: run_query('count_over_time(up{job="captiond"}[1m]) > 3'))
        assert [query for query in queries if not run_query(query)] == []
