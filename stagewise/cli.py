"""The `stagewise` command. Heavy imports wait until a command needs them, so that mistakes are reported at once."""

import logging
import os
import signal
import socket
import sys
import threading
from dataclasses import replace
from typing import Annotated

import typer

from stagewise import _launcher, _logs, _tools, _vllm
from stagewise._options import (
    BackendFlag,
    LogFormat,
    LogFormatFlag,
    Token,
    option,
    with_credentials,
    with_router_settings,
    with_sizing_settings,
)
from stagewise_proto import VERSION, files
from stagewise_proto.channels import Address, parse_addresses
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.placement import parse_range
from stagewise_router.settings import RouterSettings

__all__ = ["main"]

_app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_app.add_typer(_tools.app)
_log = logging.getLogger(__name__)
_Device = Annotated[str, option("device", "auto, cpu, cuda or cuda:N.")]
_Threads = Annotated[int | None, option("threads", "CPU threads in all. Default: one per core.", min=1, max=1024)]


def _show_version(asked: bool) -> None:
    if asked:
        print(VERSION)
        raise typer.Exit


@_app.callback()
def _stagewise(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Serve one language model from several hosts."""


@_app.command("serve")
@with_router_settings
def _serve(
    settings: RouterSettings,
    stages: Annotated[int | None, option("stages", "Default: one per GPU, or two on CPU.", min=1, max=64)] = None,
    device: _Device = "auto",
    threads: _Threads = None,
    token: Token = None,
) -> None:
    """Run a router and its stages on this machine."""
    settings = replace(settings, credentials=Credentials(token))
    _check_stage_count(settings, stages)
    listener, source = _listen(settings), files.pin(settings.model)
    devices = _launcher.assign_devices(device, len(settings.split) if settings.split else stages)
    with _launcher.launch(devices, threads or _launcher.usable_cores(), token) as local:
        _route(settings, source, listener, local)


@_app.command("router")
@with_credentials
@with_router_settings
def _router(
    settings: RouterSettings,
    credentials: Credentials,
    stage: Annotated[list[str], option("stage", "HOST:PORT of each stage, in ring order. Repeat it, or use commas.")],
    spare: Annotated[
        list[str] | None, option("spare", "HOST:PORT of stages that stand by to replace a lost one.")
    ] = None,
) -> None:
    """Run the router over stages that run elsewhere."""
    settings, addresses = replace(settings, credentials=credentials), parse_addresses(stage)
    if not addresses:
        raise StagewiseError("--stage is empty. Give each stage's HOST:PORT.")
    _check_stage_count(settings, len(addresses))
    listener = _listen(settings)
    _route(
        settings, files.pin(settings.model), listener, _launcher.RemoteStages(addresses, parse_addresses(spare or []))
    )


@_app.command("plan")
@with_sizing_settings
def _plan(
    settings: RouterSettings, memory: Annotated[str, option("memory", "Of each GPU, such as 24G,24G or 4x24G.")]
) -> None:
    """Say whether a model fits some GPUs, and how. Needs no cluster and no weights."""
    from stagewise import _plan

    sizes = _plan.parse_memory(memory)
    _check_stage_count(settings, len(sizes))
    _plan.show(settings, sizes)


@_app.command("stage")
@with_credentials
def _stage(
    credentials: Credentials,
    listen: Annotated[str, option("listen", "HOST:PORT for gRPC.")] = "127.0.0.1:50051",
    device: _Device = "auto",
    threads: _Threads = None,
    layers: Annotated[str | None, option("layers", "Accept only layers A to B-1, written A:B.")] = None,
    advertise: Annotated[
        str | None, option("advertise", "HOST:PORT at which the previous stage finds this one.")
    ] = None,
    attention_backend: BackendFlag = None,
    insecure: Annotated[bool, option("insecure", "Listen beyond loopback with no token.")] = False,
    metrics_port: Annotated[
        int | None, option("metrics-port", "Serve Prometheus metrics, on the host of --listen.", min=0, max=65535)
    ] = None,
    log_format: LogFormatFlag = LogFormat.text,
    supervised: Annotated[bool, typer.Option("--supervised", hidden=True)] = False,
) -> None:
    """Run one stage server. A router tells it which model and layers to load."""
    address, pinned = Address.parse(listen), parse_range(layers) if layers else None
    advertised = Address.parse(advertise) if advertise else None
    if not (address.is_loopback or insecure or credentials.token or credentials.mutual):
        raise StagewiseError(
            f"Anyone who can reach {address} could use this stage. "
            "Set STAGEWISE_TOKEN to one secret on every host, or add --insecure if you trust the whole network."
        )
    if supervised:  # The router reports for its own stages.
        logging.getLogger("stagewise_stage.service").setLevel(logging.ERROR)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, lambda *_: os._exit(0))  # Threads in a kernel or a download cannot be joined.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))

    from stagewise_stage import server
    from stagewise_stage.service import StageSettings

    try:
        settings = StageSettings(
            address,
            device,
            threads or _launcher.usable_cores(),
            pinned,
            advertised,
            attention_backend,
            credentials,
            metrics_port,
        )
        running, address = server.start(settings)
    except StagewiseError as error:
        if not supervised:
            raise
        print(error, flush=True)
        raise typer.Exit(1) from error
    if supervised:
        print(f"{_launcher.READY}{address}", flush=True)
    else:
        _log.info("%s%s", _launcher.READY, address)
    running.wait_for_termination()


def _exit_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def _check_stage_count(settings: RouterSettings, stages: int | None) -> None:
    if settings.split and stages and len(settings.split) != stages:
        raise StagewiseError(f"--split has {len(settings.split)} parts for {stages} stages. Give one for each stage.")


def _listen(settings: RouterSettings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        where, cause = Address(settings.host, settings.port), (error.strerror or str(error)).partition(" (")[0]
        raise StagewiseError(f"Cannot listen on {where}: {cause}. Choose another --port or --host.") from error


def _keep_torch_out() -> None:
    """transformers imports it wherever it is installed, which would cost the router seconds and memory."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Requests are tokenized side by side already.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def _route(
    settings: RouterSettings,
    source: pb.ModelSource,
    listener: socket.socket,
    stages: _launcher.LocalStages | _launcher.RemoteStages,
) -> None:
    _keep_torch_out()
    from stagewise_router import server

    server.run(settings, source, stages, listener)


def main() -> None:
    _logs.configure(as_json=False)
    notices: list[str] = []
    try:
        _app(_vllm.translate(sys.argv[1:], notices.append), prog_name="stagewise", obj=notices)
    except StagewiseError as error:
        if not _logs.is_json():
            sys.exit(f"Error: {error}")
        _log.critical("%s", error)
        sys.exit(1)
