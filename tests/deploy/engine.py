"""Builds images with a real container engine, and runs Compose projects from them.

docs/deploy.md explains the variables ENGINE, BASE_IMAGE, BUILD_OPTIONS and CPU_TORCH_INDEX.
"""

import json
import os
import secrets
import shlex
import subprocess
from contextlib import ExitStack

import psutil
from containers import compose

from support.programs import ROOT, program

ENGINE = os.environ.get("ENGINE", "docker")
# What Compose and the engine need of this shell. Any other variable could take the place of a value in a .env.
_PASSED_ON = "PATH", "HOME", "DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG"


def engine(*arguments):
    """Run a command of the engine, and return what it prints."""
    return subprocess.check_output([ENGINE, *map(str, arguments)], text=True)


def image_name(target):
    return f"stagewise-check-{target}"


def run_build(build, *options, **run_options):
    """Run the engine's build for a `build` section of a Compose file, and return the finished process."""
    arguments = build["args"] | {"BASE_IMAGE": os.environ.get("BASE_IMAGE", "")}
    if build["target"] == "cpu" and "CPU_TORCH_INDEX" in os.environ:
        arguments["TORCH_INDEX"] = os.environ["CPU_TORCH_INDEX"]
    command = [ENGINE, "build", "--file", ROOT / build["dockerfile"], "--target", build["target"]]
    command += [f"--build-arg={name}={value}" for name, value in arguments.items()]
    command += [*shlex.split(os.environ.get("BUILD_OPTIONS", "")), *options, ROOT]
    docker_format = {"BUILDAH_FORMAT": "docker"}  # Podman's default format has no health checks.
    return subprocess.run(command, env=os.environ | docker_format, **run_options)


def build_image(build):
    """Build and name the image that a `build` section of a Compose file describes."""
    run_build(build, "--tag", image_name(build["target"]), check=True)


def run_once(target, *command, options=()):
    """Run a command in a new container that has no network, and return what it prints."""
    entry, *arguments = command
    return engine("run", "--rm", "--network", "none", *options, "--entrypoint", entry, image_name(target), *arguments)


class Project(ExitStack):
    """The Compose project of one folder. It has a name of its own, so that it never touches a real deployment."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._name = f"stagewise-check-{secrets.token_hex(4)}"

    def __enter__(self):
        for service, settings in compose(self.folder).items():
            name = f"{self._name}-{service}"  # Compose would give this name to the image that it builds.
            engine("tag", image_name(settings["build"]["target"]), name)
            self.callback(engine, "rmi", name)
        self.callback(self.compose, "down", "--volumes", "--timeout", 0)
        self.callback(lambda: print(self.compose("logs")))  # pytest shows it if the test fails.
        return self

    def compose(self, *arguments):
        """Run a command of Compose, and return what it prints."""
        command = [program("docker-compose"), "--project-name", self._name, *map(str, arguments)]
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        return subprocess.check_output(command, cwd=self.folder, env=environment, stdin=subprocess.DEVNULL, text=True)

    def up(self, *options):
        self.compose("up", "--detach", "--no-build", *options)

    def inspect(self, service):
        """Return the engine's description of a service's container."""
        (description,) = json.loads(engine("inspect", self.compose("ps", "--all", "--quiet", service).strip()))
        return description

    def process(self, service):
        """Return the first process of a service's container. The container ends when that does."""
        pid = self.inspect(service)["State"]["Pid"]
        assert pid, f"{service} is not running"
        return psutil.Process(pid)

    def check_health(self, service):
        """Run the container's own health check, which must pass."""
        _, *command = self.inspect(service)["Config"]["Healthcheck"]["Test"]
        assert self.compose("exec", "-T", service, *command).strip() == "ok"

    def listening_addresses(self):
        """Return every address at which a process of the project's containers listens."""
        processes = [each for service in compose(self.folder) for each in self.process(service).children(True)]
        sockets = [each for process in processes for each in process.net_connections()]
        return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
