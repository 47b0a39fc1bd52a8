"""The files under deploy/. Checks that need helm or promtool skip without them."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

DEPLOY = Path(__file__).parents[1] / "deploy"


def run(tool, *arguments):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    done = subprocess.run([tool, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_alert_fires():
    (group,) = yaml.safe_load((DEPLOY / "helm" / "alerts.yaml").read_text())["groups"]
    tests = yaml.safe_load((DEPLOY / "alerts_test.yaml").read_text())["tests"]
    tested = {case["alertname"] for test in tests for case in test["alert_rule_test"]}
    assert tested == {rule["alert"] for rule in group["rules"]}
    assert "SUCCESS" in run("promtool", "test", "rules", DEPLOY / "alerts_test.yaml")


def test_the_chart_renders_with_everything_on():
    values = "model=a/b,grpc=true,secrets.tls=t,secrets.tenants=k,cacheClaim=c"
    flags = ("--set", f"{values},autoscaling.enabled=true,monitoring.enabled=true")
    run("helm", "lint", "--strict", DEPLOY / "helm", *flags)
    rendered = yaml.safe_load_all(run("helm", "template", "x", DEPLOY / "helm", *flags))
    kinds = {each["kind"]: each for each in rendered}
    assert {"Service", "NetworkPolicy", "ScaledObject", "PrometheusRule"} < kinds.keys()
    settings = yaml.safe_load(kinds["ConfigMap"]["data"]["settings.yaml"])
    pod = kinds["Deployment"]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > settings["exit_timeout_secs"]
    mounts = {each["mountPath"] for each in pod["containers"][0]["volumeMounts"]}
    assert {str(Path(settings[name]).parent) for name in ("tenants", "ssl_keyfile")} < mounts
