"""A --stage that names several stages. A hosts file stands in for the cluster's DNS."""

import httpx
import pytest
import yaml
from containers import DEPLOY, certify, completion, start_pod, tls_settings, with_hosts

from support.network import Network
from support.processes import COMMAND, Process, Stage, router, wait_for

TOKEN = {"STAGEWISE_TOKEN": "of this cluster"}


@pytest.fixture
def network():
    with Network([1, 2, 3, 9]) as network, network.on(9):
        yield network


def addresses(status, role="stages"):
    return [stage["address"] for stage in status[role]]


def test_the_kubernetes_pods(network, model, reference, tmp_path):
    """Run the manifest's pods with two replicas, and with mutual TLS under the pods' own names."""
    manifest = {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes/stagewise.yaml").read_text())}
    stateful = manifest["StatefulSet"]
    stage, head = (
        manifest[kind]["spec"]["template"]["spec"]["containers"][0] for kind in ("StatefulSet", "Deployment")
    )
    given = {each["name"]: each.get("value") for each in head["env"]}
    service = stateful["spec"]["serviceName"]
    assert (given["STAGEWISE_STAGE"], int(given["STAGEWISE_MIN_STAGES"])) == (service, stateful["spec"]["replicas"])
    domain = f"{service}.stagewise.svc.example"
    hosts = tmp_path / "hosts"
    names = [f"{stateful['metadata']['name']}-{ordinal}.{domain}" for ordinal in range(2)]
    secret = TOKEN | {"STAGEWISE_API_KEY": "key\n"} | tls_settings(certify(tmp_path / "tls", f"DNS:*.{domain}"))

    def pod(host, spec, **changes):
        return start_pod(network, host, tmp_path / str(host), spec, secret | changes, hosts)

    def publish(*numbers):
        hosts.write_text("".join(f"10.99.0.{n} {name} {service}\n" for n, name in zip(numbers, names, strict=False)))

    changes = dict(STAGEWISE_MIN_STAGES="2", STAGEWISE_DTYPE="float32", STAGEWISE_REGROW_AFTER="1")
    routing = pod(9, head, STAGEWISE_MODEL=str(model), **changes)
    first, second = (pod(host, stage, STAGEWISE_DEVICE="cpu") for host in (2, 1))
    first.main.said("listening on")
    publish(2)
    routing.main.said("Waiting for --min-stages 2")
    second.main.said("listening on")
    with network.on(1):
        assert second.passes(stage["livenessProbe"]["exec"]["command"])
    ready = head["readinessProbe"]["httpGet"]
    url = f"http://10.99.0.9:{ready['port']}"
    key = {"Authorization": "Bearer key"}
    with httpx.Client(base_url=url, headers=key, timeout=90, trust_env=False) as client:
        assert client.get(ready["path"]).status_code == 503
        publish(2, 1)
        routing.main.said("Serving ")
        reference.check([5, 6], completion(client, [5, 6]))

        second.main.process.terminate()
        publish(2)
        routing.main.said("Changed the ring .* draining")
        pod(3, stage, STAGEWISE_DEVICE="cpu").main.said("listening on")
        publish(2, 3)
        routing.main.said("Changed the ring .* adding")
        reference.check([7, 8], completion(client, [7, 8]))
        status = client.get("/status").json()
        assert (addresses(status), status["spares"]) == ([f"{name}:50051" for name in names], [])
    with routing.run(["stagewise", "doctor"]) as doctor:
        assert doctor.process.wait(60) == 0
        assert f"stage 1 ({names[1]}:50051)" in doctor.output


def start_stage(network, host):
    with network.on(host):
        stage = network.enter_context(Stage("--listen", "0.0.0.0", env=TOKEN))
    assert stage.address
    return stage


def test_a_stage_with_no_name_of_its_own_comes_back_at_a_new_address(network, model, reference, tmp_path):
    _, leaving, _ = (start_stage(network, host) for host in (1, 2, 3))
    (hosts := tmp_path / "hosts").write_text("10.99.0.2 pool\n10.99.0.1 pool\n")
    with router(model, ["pool"], command=with_hosts(hosts, *COMMAND), env=TOKEN) as server:
        assert addresses(server.ready().status()) == ["10.99.0.1:50051", "10.99.0.2:50051"]
        leaving.process.kill()
        server.said("The ring is broken")
        hosts.write_text("10.99.0.3 pool\n10.99.0.1 pool\n")
        reference.check([5, 6], server.complete([5, 6]))
        assert addresses(server.status()) == ["10.99.0.1:50051", "10.99.0.3:50051"]
        wait_for(lambda: not server.status()["spares"])
        targets = [each["targets"] for each in server.http.get("/metrics/targets").json()]
        assert targets == [["10.99.0.1:50151"], ["10.99.0.3:50151"]]


def test_one_host_with_several_addresses_is_one_stage(network, tmp_path):
    for host in 1, 2:
        start_stage(network, host)
    network.ip(2, "addr add 10.99.0.22/24 dev eth0")
    (hosts := tmp_path / "hosts").write_text("10.99.0.1 dual\nfd00::1 dual\n10.99.0.2 cards\n10.99.0.22 cards\n")
    with Process("doctor", "--stage", "dual,cards", command=with_hosts(hosts, *COMMAND), env=TOKEN) as doctor:
        doctor.process.wait(60)
        headings = [line for line in doctor.output.splitlines() if line.startswith("stage ")]
        assert headings == ["stage 0 (dual:50051)", "stage 1 (cards:50051)"]


@pytest.mark.slow
def test_a_name_of_one_stage_gains_addresses_and_a_drained_one_stays_out(network, model, reference, tmp_path):
    for host in 1, 2, 3:
        start_stage(network, host)
    first, second, third = (f"10.99.0.{host}:50051" for host in (1, 2, 3))
    (hosts := tmp_path / "hosts").write_text("10.99.0.1 pool\n")

    def wait_for_ring(*expected):
        wait_for(lambda: (now := server.status())["state"] == "serving" and addresses(now) == list(expected))

    with router(model, ["pool"], "--regrow-after", 1, command=with_hosts(hosts, *COMMAND), env=TOKEN) as server:
        assert addresses(server.ready().status()) == ["pool:50051"]
        hosts.write_text("10.99.0.1 pool\n10.99.0.2 pool\n")
        wait_for_ring(first, second)
        token = {"Authorization": f"Bearer {TOKEN['STAGEWISE_TOKEN']}"}
        assert server.http.post("/cluster/drain", json={"address": second}, headers=token).status_code == 200
        hosts.write_text("10.99.0.1 pool\n10.99.0.2 pool\n10.99.0.3 pool\n")
        wait_for_ring(first, third)
        reference.check([5, 6], server.complete([5, 6]))
        assert (server.status()["spares"], server.status()["recoveries"]) == ([], 0)
