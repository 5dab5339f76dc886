"""Runs the services and pods of deploy/ as plain processes, each with its own volumes and /etc/hosts.

This is quick enough for every test run. check_images.py runs real containers.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from support.processes import Process
from support.programs import ROOT, program

DEPLOY = ROOT / "deploy"


@dataclass(frozen=True)
class Image:
    """What one of our images gives to its containers. check_images.py compares each with the built image."""

    default_arguments: tuple = ()
    environment: dict = field(default_factory=dict)
    health_check: tuple = ()

    def command(self, arguments=None):
        return ["stagewise", *(arguments or self.default_arguments)]


_EVERYWHERE = {"HF_HOME": "/cache/huggingface", "PYTHONUNBUFFERED": "1"}
_ON_STAGES = _EVERYWHERE | {"STAGEWISE_LISTEN": "0.0.0.0:50051", "STAGEWISE_ADDRESS_FILE": "/home/stagewise/addresses"}
_ON_GPUS = _ON_STAGES | {"STAGEWISE_DEVICE": "cuda", "TRITON_CACHE_DIR": "/cache/triton", "XDG_CACHE_HOME": "/cache"}
IMAGES = {
    "router": Image(("router",), _EVERYWHERE, ("stagewise", "health", "router")),
    "cpu": Image(("node",), _ON_STAGES | {"STAGEWISE_DEVICE": "cpu"}, ("stagewise", "health", "stages")),
    "cuda": Image(("node",), _ON_GPUS, ("stagewise", "health", "stages")),
}


def compose_project(folder, *flags):
    """Return what `docker compose config` finds in the folder, ignoring this shell's variables."""
    command = [program("docker-compose"), *flags, "config", "--format", "json"]
    done = subprocess.run(command, cwd=folder, env={"HOME": str(folder)}, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    return json.loads(done.stdout)


def compose(folder, *flags):
    """Return the services of the folder's Compose project."""
    return compose_project(folder, *flags)["services"]


def stage_pod():
    """Return the spec of a stage's pod in the Kubernetes manifest."""
    manifests = yaml.safe_load_all((DEPLOY / "kubernetes/stagewise.yaml").read_text())
    (stages,) = (each for each in manifests if each["kind"] == "StatefulSet")
    return stages["spec"]["template"]["spec"]


def node_folder(folder, **values):
    """Copy deploy/ to the folder, and write a .env there from the example and these values."""
    shutil.copytree(DEPLOY, folder, ignore=shutil.ignore_patterns(".env", "keys", "models", "tls"))
    write_env(folder, **values)
    return folder


def gateway_folder(folder, **values):
    """Copy deploy/ to the folder, write a gateway's .env from its example and these values, and return its folder."""
    write_env(node_folder(folder) / "gateway", **values)
    return folder / "gateway"


def write_env(folder, **values):
    """Write the folder's .env from its .env.example, with these values in place of the example's."""
    lines = (folder / ".env.example").read_text().splitlines()
    kept = [line for line in lines if line.partition("=")[0] not in values]
    (folder / ".env").write_text("\n".join([*kept, *(f"{name}={value}" for name, value in values.items())]))


def certify(folder, *names):
    """Make an authority's ca.pem in the folder, and a host.pem with its host.key for these names."""
    folder.mkdir()
    common = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for options in (
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=host -keyout host.key -out host.pem -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
        f" -addext subjectAltName={','.join(names)}",
    ):
        subprocess.run(f"{common} {options}".split(), cwd=folder, check=True, capture_output=True)
    return folder


def tls_settings(folder):
    files = {"CERT": "host.pem", "KEY": "host.key", "CA": "ca.pem"}
    return {f"STAGEWISE_TLS_{name}": f"{folder}/{file}" for name, file in files.items()} | {"STAGEWISE_MUTUAL_TLS": "1"}


def with_hosts(hosts, *command):
    """Wrap a command so that it resolves names only from the file `hosts`. Rewrite that to imitate a DNS change."""
    order = hosts.with_name("nsswitch.conf")
    order.write_text("hosts: files\n")
    script = 'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && shift 2 && exec "$@"'
    return ["unshare", "--mount", "env", "RESOLV_MULTI=on", "sh", "-c", script, "sh", hosts, order, *command]


class Container:
    """Runs commands as a container of an image would. Paths under a volume's target are rewritten to its source."""

    def __init__(self, folder, image, environment, mounts=None, hosts=None):
        self.image = image
        self._mounts = {"/home/stagewise": folder, "/cache": folder} | (mounts or {})
        self._hosts = hosts or folder / "hosts"
        folder.mkdir(parents=True, exist_ok=True)
        self._hosts.touch()
        self._environment = {name: self._outside(value) for name, value in (image.environment | environment).items()}

    def _outside(self, text):
        targets = "|".join(map(re.escape, self._mounts))
        return re.sub(rf"(?:^|(?<==))({targets})(?=/|$)", lambda found: str(self._mounts[found[1]]), text)

    def run(self, command):
        name, *arguments = map(self._outside, command)
        path = Path(sys.executable).with_name(name) if name == "stagewise" else program(name)
        return Process(*arguments, command=with_hosts(self._hosts, path), env=self._environment)

    def passes(self, command):
        with self.run(command) as check:
            return check.process.wait(60) == 0

    @property
    def is_healthy(self):
        return self.passes(self.image.health_check)


def start(network, host, folder, service, hosts=""):
    """Start one of the services that `compose` returns, on a host of the network."""
    built = "build" in service
    volumes = service.get("volumes", ())
    mounts = {each["target"]: each["source"] if each["type"] == "bind" else folder for each in volumes}
    image = IMAGES[service["build"]["target"]] if built else Image()
    container = Container(folder, image, service.get("environment", {}), mounts)
    extra = (" ".join(reversed(each.split("="))) for each in service.get("extra_hosts", ()))
    (folder / "hosts").write_text(os.linesep.join([hosts, *extra, ""]))
    command = image.command(service.get("command")) if built else ["prometheus", *service["command"]]
    with network.on(host):
        container.main = network.enter_context(container.run(command))
    return container


def start_pod(network, host, folder, spec, variables, hosts):
    """Start a container of a Kubernetes manifest on a host of the network, with further variables."""
    own = {each["name"]: each["value"] for each in spec["env"] if "value" in each}
    image = IMAGES[re.search(r"stagewise-(\w+)", spec["image"])[1]]
    container = Container(folder, image, own | variables, hosts=hosts)
    with network.on(host):
        container.main = network.enter_context(container.run(image.command(spec.get("args"))))
    return container


def completion(client, prompt):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 3, "ignore_eos": True}
    response = client.post("/v1/completions", json=body | {"return_tokens_as_token_ids": True})
    assert response.status_code == 200, response.text
    return response.json()
