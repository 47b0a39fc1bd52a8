"""The chart's layouts of several pods. These skip without helm."""

import typer
import yaml

from stoker.cli.main import app
from tests.test_deploy import DEPLOY, run


def render(example):
    flags = ("-f", DEPLOY / "helm" / "examples" / f"{example}.yaml")
    flags += ("--set", "model=a/b,secrets.tenants=k,settings.max-queue-size=9")
    run("helm", "lint", "--strict", DEPLOY / "helm", *flags)
    documents = yaml.safe_load_all(run("helm", "template", "x", DEPLOY / "helm", *flags))
    specs = {(x["kind"], x["metadata"]["name"]): x.get("spec") or x["data"] for x in documents}
    pods = {name: spec["template"] for (_, name), spec in specs.items() if "template" in spec}
    commands = typer.main.get_command(app).commands
    for pod in pods.values():
        command, *words = pod["spec"]["containers"][0]["args"]
        known = {name for flag in commands[command].params for name in flag.opts}
        assert {x.partition("=")[0].replace("_", "-") for x in words if x[:2] == "--"} <= known
    front = specs["Service", "x"]["selector"].items()
    assert specs["NetworkPolicy", "x"]["podSelector"]["matchLabels"].items() == front
    (reached,) = (name for name, pod in pods.items() if front <= pod["metadata"]["labels"].items())
    return specs, {name: pod["spec"]["containers"][0] for name, pod in pods.items()}, reached


def test_several_nodes():
    specs, containers, reached = render("multi-node")
    assert reached == "x-front" and specs["Service", "x-pods"]["publishNotReadyAddresses"]
    assert specs["StatefulSet", "x-followers"]["ordinals"]["start"] == 1
    assert "livenessProbe" in containers["x-front"].keys() - containers["x-followers"].keys()
    assert containers["x-followers"]["lifecycle"] == containers["x-front"]["lifecycle"]
    variables = {each["name"]: each.get("value") for each in containers["x-followers"]["env"]}
    assert variables == {"RANK": None, "WORLD_SIZE": "2", "MASTER_ADDR": "x-front-0.x-pods"}


def test_pools_behind_a_router():
    specs, containers, reached = render("disaggregated")
    router = containers[reached]
    workers = {word.removeprefix("--worker=") for word in router["args"] if "--worker" in word}
    assert workers == {f"x-{x}.x-pods:8000" for x in ("context-0", "context-1", "generation-0")}
    assert any(word.startswith("--tenants=") for word in router["args"])
    files = {name: yaml.safe_load(text) for name, text in specs["ConfigMap", "x"].items()}
    assert not {"tenants", "max-queue-size"} & files["settings.yaml"].keys()
    assert files["router.yaml"] == {"log_format": "json", "max-queue-size": 9}
    assert "limits" not in router["resources"]
    assert containers["x-generation"]["resources"]["limits"] == {"nvidia.com/gpu": 2}
