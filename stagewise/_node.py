"""`stagewise node`: runs the stages of one host on consecutive ports, and restarts any that dies."""

import logging
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from stagewise import _assignment, _launcher
from stagewise._flags.stage_flags import StageFlags
from stagewise._stage_ranks import READY_PREFIX, StageCommand
from stagewise_proto.channels import Address
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError

_log = logging.getLogger(__name__)
# How often to look for a stage that has exited. A restart takes seconds, so looking more often would gain little.
_POLL_SECONDS = 0.5


class _Terminated(SystemExit):
    """This process has had a SIGTERM. The first drains its stages, and a second cuts that short."""


def _on_sigterm(*_: object) -> NoReturn:
    raise _Terminated(0)


def run(flags: StageFlags, credentials: Credentials, count: int | None, address_file: Path | None) -> NoReturn:
    """Start the stages, and restart any that exits, until this process is told to stop."""
    signal.signal(signal.SIGTERM, _on_sigterm)
    commands = _stage_commands(flags, credentials, count)
    with _launcher.launch(commands, credentials.token) as stages:
        addresses = stages.addresses()
        if address_file:
            _write_addresses(address_file, addresses)
        for address, command in zip(addresses, commands, strict=True):
            _log.info("%s%s (%s)", READY_PREFIX, address, command.devices)
        if flags.listen.port and len(addresses) > 1:  # With port 0, the ports are not consecutive.
            _log.info("In the router's --stage, this node is HOST:%d-%d", addresses[0].port, addresses[-1].port)
        _keep_running(stages, flags.drain_timeout)


def run_one_stage(flags: StageFlags, credentials: Credentials) -> NoReturn:
    """Start the ranks of a single stage, and restart them all if any exits, until this process is told to stop."""
    signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
    signal.signal(signal.SIGTERM, _on_sigterm)
    with _launcher.launch(_stage_commands(flags, credentials, count=1), credentials.token) as stages:
        (address,) = stages.addresses()
        _log.info("%s%s", READY_PREFIX, address)
        _keep_running(stages, flags.drain_timeout)


def _keep_running(stages: _launcher.LocalStages, drain_timeout: float) -> NoReturn:
    try:
        while True:
            time.sleep(_POLL_SECONDS)
            if description := stages.describe_exit():
                _log.log(logging.ERROR if stages.has_failure() else logging.INFO, "%s Starting it again.", description)
                stages.restart_exited()
    except _Terminated:
        stages.drain_all(drain_timeout)
        raise


def _stage_commands(flags: StageFlags, credentials: Credentials, count: int | None) -> list[StageCommand]:
    groups = _assignment.assign_devices(flags.device, count, flags.ranks, cpu_stages=1)
    devices = _assignment.with_threads(groups, flags.threads)
    if flags.layers and len(devices) > 1:
        raise StagewiseError(f"--layers is for one stage, and this node has {len(devices)}. Use the router's --split.")
    commands = []
    for index, own in enumerate(devices):
        stage_flags = _inherited_flags(flags, credentials, index)
        listen = flags.listen.shifted(index)
        commands.append(StageCommand(f"The stage on {own} ({listen})", listen, own, stage_flags))
    return commands


def _inherited_flags(flags: StageFlags, credentials: Credentials, index: int) -> list[str]:
    """Return the node's flags as its stage number `index` needs them, with each port raised by `index`."""
    values: dict[str, object] = {
        "attention-backend": flags.attention_backend,
        "kernel-check": flags.kernel_check,
        "drain-timeout": flags.drain_timeout,
        "tls-cert": credentials.cert,
        "tls-key": credentials.key,
        "tls-ca": credentials.ca,
    }
    if flags.layers:
        values["layers"] = f"{flags.layers.start}:{flags.layers.stop}"
    if flags.advertise:
        values["advertise"] = flags.advertise.shifted(index)
    if flags.metrics_port is not None:
        values["metrics-port"] = Address(flags.listen.host, flags.metrics_port).shifted(index).port
    inherited = [f"--{name}={value}" for name, value in values.items() if value is not None]
    if flags.insecure:
        inherited.append("--insecure")
    if flags.expert_parallel:
        inherited.append("--enable-expert-parallel")
    if credentials.mutual:
        inherited.append("--mutual-tls")
    return inherited


def _write_addresses(path: Path, addresses: Sequence[Address]) -> None:
    try:
        path.write_text(",".join(map(str, addresses)))
    except OSError as error:
        raise StagewiseError(f"Cannot write {path}: {error.strerror}. Change --address-file.") from error
