"""The Compose files, resolved by Compose itself and run on hosts in network namespaces."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import psutil
import pytest
import typer
import yaml
from containers import (
    DEPLOY,
    IMAGES,
    certify,
    completion,
    compose,
    compose_project,
    node_folder,
    stage_pod,
    start,
    tls_settings,
    write_env,
)

from stagewise import _assignment, _node, _variables, cli
from stagewise_proto import shared_memory
from stagewise_stage.hardware import gpus
from support.network import Network
from support.processes import wait_for
from support.programs import program
from support.reference import random_prompt
from support.releases import RELEASED_COMMITS, check_out

MONITORING = DEPLOY / "monitoring"
ADDRESSES = ["10.99.0.1:50051", "10.99.0.2:50051", "10.99.0.2:50052"]


@pytest.mark.parametrize(
    ("profiles", "expected"),
    [("gpu", "stages"), ("cpu,head", "cpu-stages router"), ("head, monitoring", "grafana prometheus router")],
)
def test_profiles_choose_the_services(tmp_path, profiles, expected):
    services = compose(node_folder(tmp_path / "node", COMPOSE_PROFILES=profiles, STAGEWISE_TOKEN="secret"))
    assert sorted(services) == expected.split()
    for service in filter(lambda each: "build" in each, services.values()):
        image = IMAGES[service["build"]["target"]]
        (cache,) = (each["target"] for each in service["volumes"] if each["type"] == "volume")
        assert image.environment["HF_HOME"].startswith(f"{cache}/")


def test_the_env_file_sets_the_build_arguments(tmp_path):
    def arguments(folder):
        services = compose(folder, "--profile", "*").values()
        return {each["build"]["target"]: each["build"]["args"] for each in services if "build" in each}

    folder = node_folder(tmp_path / "node", STAGEWISE_TOKEN="secret", TORCH_BUILD="cu126", BASE_IMAGE="our-python")
    base = {"BASE_IMAGE": "our-python"}
    assert arguments(folder) == {"router": base, "cpu": base, "cuda": base | {"TORCH_BUILD": "cu126"}}

    (folder / ".env").write_text("COMPOSE_PROFILES=gpu\nSTAGEWISE_TOKEN=secret\n")
    assert {value for each in arguments(folder).values() for value in each.values()} == {""}


@pytest.mark.parametrize("commit", RELEASED_COMMITS)
def test_the_env_file_of_a_release_keeps_its_meaning(tmp_path, commit):
    """Every variable and volume is as in that release, so that a node finds its downloads."""
    released, today = check_out(commit, tmp_path).root / "deploy", node_folder(tmp_path / "today")
    write_env(released, STAGEWISE_TOKEN="secret", STAGEWISE_API_KEY="key")
    shutil.copy(released / ".env", today)

    def meaning(folder):
        project = compose_project(folder, "--profile", "*")
        cache = project["volumes"]["cache"]["name"]
        services = [project["services"][name] for name in ("stages", "cpu-stages", "router")]
        return cache, [(each["environment"], each["volumes"][0]) for each in services]

    assert meaning(today) == meaning(released)
    assert f"HF_HOME={IMAGES['cpu'].environment['HF_HOME']} " in (released / "Dockerfile").read_text()


def test_kernels_and_their_check_are_kept_on_the_volume(tmp_path):
    volumes = compose(node_folder(tmp_path / "node", STAGEWISE_TOKEN="secret"))["stages"]["volumes"]
    (in_compose,) = (each["target"] for each in volumes if each["type"] == "volume")
    (in_kubernetes,) = (each for each in stage_pod()["containers"][0]["volumeMounts"] if each["name"] == "cache")
    for variable in "XDG_CACHE_HOME", "TRITON_CACHE_DIR":
        folder = Path(IMAGES["cuda"].environment[variable])
        assert folder.is_relative_to(in_compose)
        assert folder.is_relative_to(in_kubernetes["mountPath"])


def stages_of_node(environment, gpu_count):
    """Run the GPU image's command up to the start of its stages. Return each one's port, ranks and use of -ep."""
    image, commands = IMAGES["cuda"], []

    def run(flags, credentials, count, _):
        commands.extend(_node._stage_commands(flags, credentials, count))

    with (
        mock.patch.dict(os.environ, image.environment | environment),
        mock.patch.object(_node, "run", run),
        mock.patch.object(_assignment, "_survey_gpus", return_value=gpus.Survey(gpu_count, "")),
        mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=2 << 30)),
        mock.patch("stagewise._logs.configure"),
    ):
        _variables.tidy(os.environ)
        typer.main.get_command(cli._app)(image.command()[1:], standalone_mode=False, obj=[])
    return [(each.listen.port, len(each.devices.names), "--enable-expert-parallel" in each.flags) for each in commands]


def test_the_env_file_groups_gpus_into_stages(tmp_path):
    def stages(folder):
        return stages_of_node(compose(folder)["stages"]["environment"], gpu_count=4)

    settings = {"STAGEWISE_TENSOR_PARALLEL_SIZE": 2, "STAGEWISE_ENABLE_EXPERT_PARALLEL": "true"}
    grouped = node_folder(tmp_path / "grouped", STAGEWISE_TOKEN="secret", **settings)
    assert stages(grouped) == [(50051, 2, True), (50052, 2, True)]

    one_for_each_gpu = [(port, 1, False) for port in range(50051, 50055)]
    plain = node_folder(tmp_path / "plain", STAGEWISE_TOKEN="secret")
    assert stages(plain) == one_for_each_gpu
    (plain / ".env").write_text("COMPOSE_PROFILES=gpu\nSTAGEWISE_TOKEN=secret\n")  # A file from before these settings.
    assert stages(plain) == one_for_each_gpu


def test_a_pod_is_one_stage():
    (container,) = stage_pod()["containers"]
    environment = {each["name"]: each["value"] for each in container["env"]} | {"STAGEWISE_TOKEN": "secret"}
    gpu_count = container["resources"]["limits"]["nvidia.com/gpu"]
    assert stages_of_node(environment, gpu_count) == [(50051, gpu_count, False)]
    environment |= {"STAGEWISE_TENSOR_PARALLEL_SIZE": "8", "STAGEWISE_ENABLE_EXPERT_PARALLEL": "true"}
    assert stages_of_node(environment, gpu_count=8) == [(50051, 8, True)]


def test_containers_have_the_shared_memory_for_sixteen_ranks(tmp_path):
    needed = 16 * shared_memory.BYTES_PER_RANK
    assert int(compose(node_folder(tmp_path / "node", STAGEWISE_TOKEN="secret"))["stages"]["shm_size"]) >= needed
    pod = stage_pod()
    mounted = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
    (volume,) = (each["emptyDir"] for each in pod["volumes"] if each["name"] == mounted[str(shared_memory.FOLDER)])
    assert volume["medium"] == "Memory"
    assert int(volume["sizeLimit"].removesuffix("Gi")) << 30 >= needed


def test_nothing_is_open_by_default(tmp_path):
    with pytest.raises(ValueError, match="STAGEWISE_TOKEN"):
        compose(node_folder(tmp_path / "blank"))
    head = compose(node_folder(tmp_path / "head", STAGEWISE_TOKEN="secret"), "--profile", "*")
    assert not head["router"]["environment"]["STAGEWISE_HOST"]
    assert "--web.listen-address=127.0.0.1:9090" in head["prometheus"]["command"]
    assert head["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    demo = compose(DEPLOY / "demo", "--profile", "*")
    published = {name: {port["host_ip"] for port in each["ports"]} for name, each in demo.items() if "ports" in each}
    assert published == {name: {"127.0.0.1"} for name in ("router", "prometheus", "grafana")}


def test_the_alert_rules():
    for command in ["check", "config", MONITORING / "prometheus.yml"], ["test", "rules", "alerts_test.yml"]:
        subprocess.run([program("promtool"), *command], cwd=DEPLOY.parent / "tests/deploy", check=True)


def test_the_demo(model, reference, tmp_path):
    (tmp_path / ".env").write_text(f"STAGEWISE_MODEL={model}")
    services = compose(DEPLOY / "demo", "--env-file", tmp_path / ".env")
    services["router"]["environment"]["STAGEWISE_DTYPE"] = "float32"
    numbers = {name: number for number, name in enumerate(services, 1)}
    hosts = "\n".join(f"10.99.0.{number} {name}" for name, number in numbers.items())
    with Network([*numbers.values(), 9]) as network, network.on(9):
        running = {name: start(network, numbers[name], tmp_path / name, each, hosts) for name, each in services.items()}
        running["router"].main.said("Serving ")
        with httpx.Client(base_url=f"http://10.99.0.{numbers['router']}:8000", timeout=60, trust_env=False) as client:
            reference.check([5, 6], completion(client, [5, 6]))
            assert len(client.get("/status").json()["stages"]) == 3


def test_two_nodes_with_tls_and_monitoring(model, reference, tmp_path):
    """These checks share a test because the cluster is slow to start. The second node's CPU stands in for two GPUs."""
    shared = {"STAGEWISE_TOKEN": "'of this cluster'"} | tls_settings("/tls")
    head = node_folder(
        tmp_path / "head",
        COMPOSE_PROFILES="cpu,head,monitoring",
        MODELS_DIR=model.parent,
        STAGEWISE_MODEL=f'"/models/{model.name}"',
        STAGEWISE_STAGE="10.99.0.1, 10.99.0.2:50051-50052 \r",
        STAGEWISE_API_KEY="key",
        STAGEWISE_DTYPE="float32",
        **shared,
    )
    other = node_folder(tmp_path / "b", COMPOSE_PROFILES="gpu", STAGEWISE_DEVICE="cpu", STAGEWISE_STAGES=2, **shared)
    (other / "tls").symlink_to(certify(head / "tls", "IP:10.99.0.1", "IP:10.99.0.2"))
    services = {(1, name): each for name, each in compose(head).items() if name != "grafana"}
    services |= {(2, name): each for name, each in compose(other).items()}

    with (
        Network([1, 2]) as network,
        network.on(1),
        httpx.Client(base_url="http://10.99.0.1:8000", timeout=90, trust_env=False) as client,
    ):
        running = {name: start(network, host, tmp_path / name, each) for (host, name), each in services.items()}
        cluster = SimpleNamespace(network=network, client=client, node=running["stages"], router=running["router"])
        cluster.router.main.said("Serving ")
        assert client.get("/status").status_code == 401
        client.headers["Authorization"] = "Bearer key"
        reference.check([5, 6], completion(client, [5, 6]))
        assert [stage["address"] for stage in client.get("/status").json()["stages"]] == ADDRESSES
        assert cluster.router.is_healthy
        assert "gRPC at 0.0.0.0:50050" in cluster.router.main.output
        check_monitoring(client, compose(head)["grafana"])
        check_a_dying_stage(cluster, reference)


def check_monitoring(client, grafana):
    mounted = {each["target"]: each["source"] for each in grafana["volumes"]}
    folder, _, name = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"].rpartition("/")
    assert yaml.safe_load((MONITORING / mounted[folder] / "provider.yaml").read_text())["providers"][0]["options"] == {
        "path": folder
    }
    panels = json.loads((MONITORING / mounted[folder] / name).read_text())["panels"]
    (source,) = yaml.safe_load((MONITORING / "grafana/datasources/prometheus.yaml").read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
    url = grafana["environment"][source["url"].removeprefix("$")]

    def ask(query):
        answer = client.get(f"{url}/api/v1/query", params={"query": query.replace("$__rate_interval", "1m")}).json()
        return [each["metric"] for each in answer["data"]["result"] if each["value"][1] != "NaN"]

    def stages_scraped_twice():
        return sorted(each["address"] for each in ask("count_over_time(stagewise_stage_steps_total[1m]) > 1"))

    queries = [(each["expr"], each["legendFormat"]) for panel in panels for each in panel["targets"]]
    wait_for(lambda: ask("stagewise_steps_total > 0") or time.sleep(0.5), 60)
    completion(client, random_prompt(40))  # This falls between two scrapes, so that rates are above zero.
    wait_for(lambda: stages_scraped_twice() == ADDRESSES or time.sleep(0.5), 60)
    for query, legend in queries:
        rows = wait_for(lambda query=query: ask(query) or time.sleep(0.5))
        assert all(set(re.findall(r"{{(\w+)}}", legend)) <= row.keys() for row in rows), query

    # The alerts' own tests make their series up, so check that a real cluster has those series.
    rules = (MONITORING / "alerts.yml").read_text()
    for selector in set(re.findall(r"\b(?:up\b|stagewise_\w+|vllm:\w+)(?:{[^{}]+})?", rules)):
        assert ask(selector), selector
    assert len(ask('up{job="stagewise-stages"} == 1 and on (address) stagewise_member_up == 1')) == 3


def check_a_dying_stage(cluster, reference):
    node = cluster.node.main
    children = psutil.Process(node.process.pid).children()
    (second,) = (child for child in children if "0.0.0.0:50052" in child.cmdline())
    with cluster.network.on(2):
        assert cluster.node.is_healthy
        node.process.send_signal(signal.SIGSTOP)  # While the node is stopped, it cannot restart the stage.
        second.kill()
        assert not cluster.node.is_healthy
    assert not cluster.router.is_healthy
    node.process.send_signal(signal.SIGCONT)
    node.said(r"The stage on cpu \(0.0.0.0:50052\) was killed.* Starting it again")
    reference.check([7, 8], completion(cluster.client, [7, 8]))

    children = psutil.Process(node.process.pid).children()
    node.process.terminate()
    assert node.process.wait(30) == 0
    assert [child.is_running() for child in children] == [False, False]
