"""The entry point of the `stagewise` command, and the commands that start servers or plan for them.

Heavy imports wait until a command needs them, so that mistakes are reported at once.
"""

import contextlib
import json
import logging
import os
import socket
import sys
from dataclasses import replace
from typing import Annotated, Any

import typer

from stagewise import _client_commands, _launcher, _local_ring, _logs, _node, _stage_process, _variables
from stagewise._arguments import doubtful_model
from stagewise._arguments.given import MODEL_MAY_BE_KEY
from stagewise._arguments.preparation import prepare
from stagewise._flags.credential_flags import with_credentials, with_token
from stagewise._flags.declaration import Topic, option
from stagewise._flags.gateway_flags import with_gateway_settings
from stagewise._flags.router_flags import with_router_settings, with_sizing_settings
from stagewise._flags.shared_flags import AddressFile, Device, TensorParallelSize, Threads, address_list
from stagewise._flags.stage_flags import StageFlags, with_stage_flags
from stagewise_proto import VERSION, files
from stagewise_proto.channels import MAX_LOCAL_STAGES, Address, is_ip
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.gateway.gateway_settings import GatewaySettings
from stagewise_router.settings import LISTEN_BACKLOG, RouterSettings
from stagewise_stage.group.rank_setup import RankSetup

__all__ = ["main"]

_app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_app.add_typer(_client_commands.app)
_log = logging.getLogger(__name__)
_ModelMayBeKey = Annotated[bool, typer.Option(MODEL_MAY_BE_KEY, hidden=True)]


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
@with_token
@with_router_settings
def _serve(
    settings: RouterSettings,
    credentials: Credentials,
    stages: Annotated[
        int | None,
        option(
            "stages",
            Topic.STAGES,
            "The number of stages to start. By default there is one for each GPU, two on a CPU, or one in all with "
            "--tensor-parallel-size.",
            min=1,
            max=MAX_LOCAL_STAGES,
        ),
    ] = None,
    tensor_parallel_size: TensorParallelSize = None,
    device: Device = "auto",
    threads: Threads = None,
    model_may_be_key: _ModelMayBeKey = False,
) -> None:
    """Run a router and its stages on this machine."""
    settings = replace(settings, credentials=credentials)
    shape = _local_ring.RingShape.from_flags(stages, tensor_parallel_size, settings.split)
    settings.check_stage_count(shape.stages)
    listener = _listen(settings)
    source = _pin(settings, model_may_be_key)
    ring = _local_ring.launch_ring(shape, source, device, threads, credentials.token, settings.drain_timeout)
    with ring as local_stages:
        _run_router(settings, source, listener, local_stages)


@_app.command("router")
@with_credentials
@with_router_settings
def _router(
    settings: RouterSettings,
    credentials: Credentials,
    stage: Annotated[
        list[str],
        option(
            "stage",
            Topic.STAGES,
            "The stages in ring order, each as HOST or HOST:PORT, or as HOST:FIRST-LAST for a range of ports. "
            "Repeat the flag, or separate them with commas.",
        ),
    ],
    spare: Annotated[
        list[str] | None,
        option("spare", Topic.STAGES, "Stages that stand by to replace a lost one, written as for --stage."),
    ] = None,
    min_stages: Annotated[
        int,
        option("min-stages", Topic.STAGES, "Wait until the DNS names in --stage lead to this many stages.", min=1),
    ] = 1,
    model_may_be_key: _ModelMayBeKey = False,
) -> None:
    """Run the router over stages that run elsewhere."""
    settings = replace(settings, credentials=credentials, min_stages=min_stages)
    addresses = address_list("--stage", stage)
    spares = address_list("--spare", spare)
    if not addresses:
        raise StagewiseError("--stage is empty. Give each stage's HOST:PORT.")
    # A DNS name may stand for several stages, so their number is known here only if all are IP addresses.
    if all(is_ip(address.host) for address in addresses):
        settings.check_stage_count(len(addresses))
        if len(addresses) < min_stages:
            raise StagewiseError(
                f"--min-stages is {min_stages}, but --stage lists {len(addresses)}. "
                "List more stages, or lower --min-stages."
            )
    listener = _listen(settings)
    _run_router(settings, _pin(settings, model_may_be_key), listener, _launcher.RemoteStages(addresses, spares))


@_app.command("gateway")
@with_gateway_settings
def _gateway(settings: GatewaySettings) -> None:
    """Serve every API on one port, in front of several routers. Streams go on when one of those is lost."""
    listener = _listen(settings)
    from stagewise_router.gateway import gateway_server

    gateway_server.run(settings, listener)


@_app.command("plan")
@with_sizing_settings
def _plan(
    settings: RouterSettings,
    memory: Annotated[str, option("memory", Topic.MEMORY, "The memory of each GPU, such as 24G,24G or 4x24G.")],
    tensor_parallel_size: TensorParallelSize = None,
) -> None:
    """Say whether a model fits some GPUs, and how. This needs no cluster and no weights."""
    from stagewise import _fit_report

    _fit_report.show(settings, _fit_report.parse_memory(memory), tensor_parallel_size or 1)


@_app.command("node")
@with_credentials
@with_stage_flags
def _run_node(
    flags: StageFlags,
    credentials: Credentials,
    stages: Annotated[
        int | None,
        option(
            "stages",
            Topic.STAGES,
            "The number of stages to start. By default there are enough to use every GPU, or one on a CPU.",
            min=1,
            max=MAX_LOCAL_STAGES,
        ),
    ] = None,
    address_file: AddressFile = None,
) -> None:
    """Run stages on all GPUs of this host, on consecutive ports, and restart any that dies."""
    flags.check_guarded(credentials)
    _node.run(flags, credentials, stages, address_file)


@_app.command("stage")
@with_credentials
@with_stage_flags
def _stage(
    flags: StageFlags,
    credentials: Credentials,
    supervised: Annotated[bool, typer.Option("--supervised", hidden=True)] = False,
    quiet: Annotated[bool, typer.Option("--quiet", hidden=True)] = False,
    rank_setup: Annotated[str | None, typer.Option("--rank-setup", hidden=True)] = None,
    report_to: Annotated[int, typer.Option("--report-to", hidden=True)] = 1,
) -> None:
    """Run one stage server. A router tells it which model and layers to load."""
    flags.check_guarded(credentials)
    if flags.ranks > 1:  # This process then only starts the ranks, and restarts them after a fault.
        _node.run_one_stage(flags, credentials)
    elif supervised:
        setup = RankSetup(*json.loads(rank_setup)) if rank_setup else None
        _stage_process.run_supervised(flags, credentials, setup, quiet, report_to)
    else:
        _stage_process.run(flags, credentials)


def _listen(settings: RouterSettings | GatewaySettings) -> socket.socket:
    """Open the API's socket. This comes before anything slow, so that a busy port is reported at once."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        address = Address(settings.host, settings.port)
        cause, _, _ = (error.strerror or str(error)).partition(" (")  # Python repeats the address in brackets.
        raise StagewiseError(f"Cannot listen on {address}: {cause}. Choose another --port or --host.") from error


def _pin(settings: RouterSettings, model_may_be_key: bool) -> pb.ModelSource:
    """Resolve MODEL to a folder or a commit. Once that has worked, MODEL is known not to be a key."""
    with doubtful_model.hidden(settings.model) if model_may_be_key else contextlib.nullcontext():
        return files.pin(settings.model, settings.revision)


def _keep_torch_out() -> None:
    """Stop transformers from importing torch, which would cost the router seconds and memory."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The router tokenizes requests in parallel itself.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def _run_router(
    settings: RouterSettings,
    source: pb.ModelSource,
    listener: socket.socket,
    stages: _launcher.LocalStages | _launcher.RemoteStages,
) -> None:
    _keep_torch_out()
    from stagewise_router import server

    server.run(settings, source, stages, listener)


def _has_log_format(command: Any) -> bool:
    return command is not None and any(flag.name == "log_format" for flag in command.params)


def main() -> None:
    """Run the command that `sys.argv` asks for. A StagewiseError ends it with one line and status 1."""
    _logs.configure(as_json=False)
    # gRPC's own resolver reads /etc/hosts differently from the system's, and knows no .local names.
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
    try:
        _variables.tidy(os.environ)
        group: Any = typer.main.get_command(_app)
        notices: list[str] = []
        arguments = prepare(sys.argv[1:], group.commands, os.environ, notices.append)
        notices = list(dict.fromkeys(notices))
        if arguments and _has_log_format(group.commands.get(arguments[0])):
            # The callback of --log-format logs the notices, once it has set their format.
            known = {flag.envvar for each in group.commands.values() for flag in each.params if flag.envvar}
            notices += _variables.warnings_of_unknown(os.environ, known)
        else:
            for notice in notices:
                _log.warning("%s", notice)
        group(arguments, prog_name="stagewise", obj=notices)
    except StagewiseError as error:
        message = _variables.name_sources(str(error), os.environ, sys.argv)
        if not _logs.is_json():
            sys.exit(f"Error: {message}")
        _log.critical("%s", message)
        sys.exit(1)
