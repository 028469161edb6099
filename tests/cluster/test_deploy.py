"""As much of the Dockerfile and the manifests as can be checked without Docker or a cluster."""

import json
import re
import shlex
import subprocess
import tomllib

import kubernetes_validate
import pytest
import yaml

from jetstream_pt.cli.flags import parse
from jetstream_pt.cluster.placement import RayConfig
from jetstream_pt.config import EngineConfig
from jetstream_pt.serving.settings import ServerConfig
from tests.cluster.processes import ROOT

KUBERNETES = "1.34"


def documents(name):
    return list(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))


def server_of(arguments):
    assert arguments[0] == "serve"
    server = parse(arguments[1:], EngineConfig, ServerConfig, RayConfig)[1]
    assert server.host == "0.0.0.0"
    return server


def test_the_kubernetes_manifest_fits_the_schemas_and_the_server():
    deployment, service = documents("kubernetes.yaml")
    for each in (deployment, service):
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    server = server_of(container["args"])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"grpc": server.port, "http": server.http_port, "metrics": server.prometheus_port}
    assert container["livenessProbe"]["grpc"]["port"] == server.port
    assert pod["terminationGracePeriodSeconds"] > server.drain_timeout
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(service | {"spek": {}}, KUBERNETES, strict=True)


def test_the_kuberay_manifest_fits_the_schemas_and_the_server():
    job, service, policy = documents("kuberay.yaml")
    cluster = job["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    for each in (service, policy, *({"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in groups)):
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    server = server_of(shlex.split(job["spec"]["entrypoint"])[1:])
    assert [port["port"] for port in service["spec"]["ports"]] == [server.port, server.http_port]


@pytest.mark.parametrize(("extras", "wanted"), [("", ["/source"]), ("tpu,ray", ["/source[tpu,ray]", "ray[default]"])])
def test_an_image_with_ray_has_the_dashboard_that_kuberay_needs(extras, wanted):
    command = re.search(r"^RUN (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.M)[1]
    script = f'PINS=tpu EXTRAS={extras}; pip() {{ echo "$@"; }}; {command}'
    assert subprocess.check_output(["sh", "-c", script], text=True).partition("tpu.txt")[2].split() == wanted


def test_the_dockerfile_names_pins_extras_and_flags_that_exist():
    text = (ROOT / "Dockerfile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert all((ROOT / "deps" / f"{pins}.txt").exists() for pins in re.findall(r"PINS=(\w+)", text))
    assert {name for names in re.findall(r"EXTRAS=([\w,]+)", text) for name in names.split(",")} <= set(extras)
    server = server_of(json.loads(re.search(r"^CMD (.*)", text, re.M)[1]))
    assert f"EXPOSE {server.http_port} {server.port}" in text
