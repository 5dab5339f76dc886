"""The set-ups for replicas behind gateways, resolved by Compose and by kubectl themselves."""

import subprocess
from types import SimpleNamespace

import httpx
import pytest
import yaml
from containers import DEPLOY, completion, compose, gateway_folder, node_folder, start_pod

from support.network import Network
from support.programs import program
from support.streams import Streams


@pytest.fixture(scope="module")
def manifests():
    """The objects that `kubectl apply --kustomize` would send, by kind and name."""
    rendered = subprocess.check_output([program("kubectl"), "kustomize", DEPLOY / "kubernetes-replicas"])
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(rendered)}


def selected(manifests, labels):
    """Return the names of the workloads whose pods have these labels."""
    templates = {name: each["spec"]["template"] for (_, name), each in manifests.items() if "template" in each["spec"]}
    return sorted(name for name, each in templates.items() if labels.items() <= each["metadata"]["labels"].items())


def behind(manifests, service):
    return selected(manifests, manifests["Service", service]["spec"]["selector"])


def container_of(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container


def variables_of(workload):
    return {each["name"]: each.get("value") for each in container_of(workload)["env"]}


def test_a_compose_gateway_can_share_a_host_with_a_head_node(tmp_path):
    (gateway,) = compose(gateway_folder(tmp_path / "front")).values()
    node = compose(node_folder(tmp_path / "node", STAGEWISE_TOKEN="secret"))
    assert gateway["environment"]["STAGEWISE_PORT"] == "8080"
    assert gateway["environment"]["STAGEWISE_HOST"] == ""
    assert gateway["build"]["target"] == node["router"]["build"]["target"]


def test_a_compose_gateway_needs_its_routers(tmp_path):
    with pytest.raises(ValueError, match=r"STAGEWISE_ROUTER.*the URL of each router"):
        compose(gateway_folder(tmp_path / "front", STAGEWISE_ROUTER=""))


@pytest.mark.parametrize("replica", ["a", "b"])
def test_each_router_finds_only_its_own_stages(manifests, replica):
    router, stages = manifests["Deployment", f"router-{replica}"], manifests["StatefulSet", f"stage-{replica}"]
    service = variables_of(router)["STAGEWISE_STAGE"]
    assert service == stages["spec"]["serviceName"]
    assert behind(manifests, service) == [f"stage-{replica}"]
    for workload in router, stages:
        assert selected(manifests, workload["spec"]["selector"]["matchLabels"]) == [workload["metadata"]["name"]]


def test_the_gateways_find_every_router(manifests):
    gateway = manifests["Deployment", "gateway"]
    url = httpx.URL(variables_of(gateway)["STAGEWISE_ROUTER"])
    assert behind(manifests, url.host) == ["router-a", "router-b"]
    assert manifests["Service", url.host]["spec"]["clusterIP"] == "None"
    assert behind(manifests, "gateway") == ["gateway"]
    assert container_of(gateway)["image"] == container_of(manifests["Deployment", "router-a"])["image"]
    assert {each["metadata"]["namespace"] for each in manifests.values()} == {"stagewise"}


def test_a_gateway_pod_has_the_time_to_drain(manifests):
    gateway = manifests["Deployment", "gateway"]
    _, sleep = container_of(gateway)["lifecycle"]["preStop"]["exec"]["command"]
    needed = int(sleep) + int(variables_of(gateway)["STAGEWISE_DRAIN_TIMEOUT"])
    assert gateway["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > needed


@pytest.mark.slow
def test_streams_outlive_the_pod_of_a_router(manifests, model, reference, tmp_path):
    """Run a gateway's pod and both replicas, with one stage each. A hosts file stands in for the cluster's DNS."""
    hosts = tmp_path / "hosts"
    stage_names = "10.99.0.1 stages-a\n10.99.0.2 stages-b\n"
    hosts.write_text(stage_names + "10.99.0.3 routers\n")
    secret = {"STAGEWISE_TOKEN": "of this cluster", "STAGEWISE_API_KEY": "key"}
    ring = {"STAGEWISE_MODEL": str(model), "STAGEWISE_MIN_STAGES": "1", "STAGEWISE_DTYPE": "float32"}
    gateway = container_of(manifests["Deployment", "gateway"])
    probe = gateway["readinessProbe"]["httpGet"]
    url, key = f"http://10.99.0.9:{probe['port']}", {"Authorization": "Bearer key"}

    with (
        Network([1, 2, 3, 4, 9]) as network,
        network.on(9),
        httpx.Client(base_url=url, headers=key, timeout=90, trust_env=False) as client,
    ):

        def pod(host, kind, name, variables):
            return start_pod(network, host, tmp_path / name, container_of(manifests[kind, name]), variables, hosts)

        front = pod(9, "Deployment", "gateway", {})
        front.main.said("Serving as a gateway")
        assert client.get(probe["path"]).status_code == 200
        assert client.get("/health").status_code == 503

        for host, name in (1, "stage-a"), (2, "stage-b"):
            pod(host, "StatefulSet", name, secret | {"STAGEWISE_DEVICE": "cpu", "STAGEWISE_THREADS": "1"})
        first, second = (
            pod(host, "Deployment", name, secret | ring) for host, name in [(3, "router-a"), (4, "router-b")]
        )
        for router in first, second:
            router.main.said("Serving ")
        reference.check([5, 6], completion(client, [5, 6]))

        # So far DNS has named only the first router, so every stream starts there.
        server = SimpleNamespace(http=client)
        expected = Streams(server, max_tokens=300).results()
        streams = Streams(server, max_tokens=300).underway()
        first.main.process.kill()
        assert streams.unfinished() == len(expected)
        hosts.write_text(stage_names + "10.99.0.4 routers\n")
        assert streams.results() == expected
