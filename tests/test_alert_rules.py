"""The shipped Prometheus alert rules, evaluated by promtool on Antrum's own metrics."""

import json

from prometheus_client.parser import text_string_to_metric_families

from plugin.core.interface_settings import AtnaConfig
from plugin.monitoring.exposition import render_metrics
from testkit.pipeline import build_tiny_study
from testkit.processes import run_process
from testkit.requirements import ROOT, require_tool

RULES_PATH = ROOT / "configs/prometheus/alerts.yaml"
BAD_VALUES = {
    "AntrumDown": ("up", 0),
    "AntrumBacklog": ("antrum_overdue_seconds", 1000),
    "AntrumDeliveryFailing": ("antrum_outbox_failing_objects", 1),
    "AntrumOpenHolds": ("antrum_holds", 1),
    "AntrumOpenTasks": ("antrum_tasks", 1),
    "AntrumAuditForwardingBehind": ("antrum_audit_forwarding_age_seconds", 1000),
    "AntrumLowDisk": ("antrum_spool_free_bytes", 10**9),
    "AntrumNoImages": ("antrum_last_image_timestamp_seconds", -4 * 86400),  # promtool starts at 0
}


def build_case(values, expected_alerts):
    """Return a promtool test in which each metric keeps its value for two hours."""
    series = [
        {"series": f'{name}{{job="antrum"}}', "values": f"{value:.0f}+0x120"}
        for name, value in values.items()
    ]
    samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in expected_alerts]
    expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
    test = {"expr": expression, "eval_time": "2h", "exp_samples": samples}
    return {"interval": "1m", "input_series": series, "promql_expr_test": [test]}


def test_each_alert_fires_for_its_own_condition_only(pipeline, tmp_path):
    pipeline.deliver_images(build_tiny_study())
    pipeline.installation.settings.atna = AtnaConfig.model_construct()
    families = text_string_to_metric_families(render_metrics(pipeline.installation).decode())
    healthy = {each.name: each.samples[0].value for each in families if each.type == "gauge"}
    healthy |= {"up": 1, "antrum_spool_free_bytes": healthy["antrum_spool_free_bytes"] + 10**10}
    assert {name for name, _ in BAD_VALUES.values()} <= healthy.keys()
    assert RULES_PATH.read_text().count("- alert:") == len(BAD_VALUES)
    cases = [build_case(healthy | dict([change]), [name]) for name, change in BAD_VALUES.items()]
    document = {"rule_files": [str(RULES_PATH)], "tests": [build_case(healthy, []), *cases]}
    (tmp_path / "test.yaml").write_text(json.dumps(document))
    for arguments in (("check", "rules", RULES_PATH), ("test", "rules", tmp_path / "test.yaml")):
        result = run_process(require_tool("promtool"), *arguments)
        assert result.returncode == 0, result.stdout + result.stderr
