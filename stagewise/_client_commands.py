"""The commands that talk to servers which are already running. Each imports its own module only when it runs."""

import json
from enum import StrEnum
from typing import Annotated, Any

import typer

from stagewise._bench.command import bench
from stagewise._flags.credential_flags import with_credentials, with_token
from stagewise._flags.declaration import Topic, option, parse_flag
from stagewise._flags.shared_flags import (
    DEFAULT_LISTEN,
    DEFAULT_URL,
    AddressFile,
    ApiKey,
    Host,
    Listen,
    Port,
    SslCertfile,
    Url,
    address_list,
)
from stagewise._terminal import printable
from stagewise_proto.channels import Address, parse_addresses
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError, describe_layers
from stagewise_router.control.discovery import Directory
from stagewise_router.settings import RouterSettings

app = typer.Typer()
_Role = StrEnum("_Role", "router stages")
_HostAction = StrEnum("_HostAction", "add drain")


def _fetch_status(url: str, api_key: str | None, may_be_gateway: bool = False) -> dict[str, Any]:
    """Return what the router at `url` answers at /status."""
    from stagewise._client import ApiClient

    status = ApiClient(url, api_key).get("status")
    if may_be_gateway and isinstance(status, dict) and {"state", "routers"} <= status.keys():
        return status
    if not (isinstance(status, dict) and {"state", "stages", "events"} <= status.keys()):
        raise StagewiseError(f"{url} is not a Stagewise router. Check --url.")
    return status


@app.command("status")
def _show_status(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print the router's /status as JSON.", rich_help_panel=Topic.OUTPUT.value),
    ] = False,
) -> None:
    """Show what a router or a gateway is running. The exit status is 1 unless it is serving."""
    from stagewise import _status

    status = _fetch_status(url, api_key, may_be_gateway=True)
    if as_json:
        print(json.dumps(status, indent=2))
    else:
        _status.show(status)
    if status["state"] != "serving":
        raise typer.Exit(1)


@app.command("cluster")
@with_token
def _change_hosts(
    credentials: Credentials,
    action: Annotated[_HostAction, typer.Argument(help="Whether to put stages into the ring, or take them out.")],
    address: Annotated[
        str, typer.Argument(help="The stage as HOST or HOST:PORT, or several as HOST:FIRST-LAST or with commas.")
    ],
    url: Url = DEFAULT_URL,
) -> None:
    """Add a host to a running router, or drain one. It returns when the change is made, and no request is lost."""
    from stagewise._client import ApiClient

    if not parse_addresses([address]):
        raise StagewiseError("ADDRESS is empty. Give a stage's HOST:PORT.")
    # A proxy that is set for downloads must not see the cluster token.
    ring = ApiClient(url, credentials.token or "", may_use_proxy=False).post(f"cluster/{action}", {"address": address})
    if not (isinstance(ring, dict) and {"stages", "max_model_len"} <= ring.keys()):
        raise StagewiseError(f"{url} is not a Stagewise router. Check --url.")
    for rank, stage in enumerate(ring["stages"]):
        layers = describe_layers(range(*stage["layers"])) if stage["layers"] else "to load"
        print(printable(f"stage {rank} ({stage['address']}) has layers {layers}"))
    print(printable(f"A request may have up to {ring['max_model_len']} tokens."))


@app.command("doctor")
@with_credentials
def _doctor(
    credentials: Credentials,
    stage: Annotated[
        list[str] | None,
        option(
            "stage",
            Topic.STAGES,
            "The stages to check, written as for the router. By default the router at --url is asked for them.",
        ),
    ] = None,
    spare: Annotated[
        list[str] | None, option("spare", Topic.STAGES, "The spare stages to check, written as for the router.")
    ] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Check every host and link of a cluster from this machine. The exit status is 1 if there is a fault."""
    from stagewise._doctor import Doctor

    stages = Directory(address_list("--stage", stage), credentials).survey()
    spares = Directory(address_list("--spare", spare), credentials).survey()
    if not stages:
        try:
            status = _fetch_status(url, api_key)
        except StagewiseError as error:
            raise StagewiseError(f"{error} Or name the stages with --stage.") from error
        stages = [Address.parse(each["address"]) for each in status["stages"]]
        spares = [Address.parse(each["address"]) for each in status["spares"]]
    if not Doctor(stages, spares, credentials).examine():
        raise typer.Exit(1)


@app.command("health")
@with_credentials
def _check_health(
    credentials: Credentials,
    of: Annotated[_Role, typer.Argument(help="Whether to check this host's router or its stages.")],
    host: Host = RouterSettings.host,
    port: Port = RouterSettings.port,
    ssl_certfile: SslCertfile = None,
    listen: Listen = DEFAULT_LISTEN,
    address_file: AddressFile = None,
) -> None:
    """Check this host's router or stages, given the flags that started them. The exit status is 1 on a fault."""
    from stagewise import _health

    if of is _Role.router:
        _health.check_router(Address(host, port), https=bool(ssl_certfile))
    else:
        listed = address_file.read_text() if address_file and address_file.is_file() else ""
        addresses = parse_addresses([listed]) or [parse_flag("--listen", Address.parse, listen)]
        for address in addresses:
            _health.check_stage(address, credentials)
    print("ok")


@app.command("chat")
def _chat(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    system_prompt: Annotated[
        str | None, option("system-prompt", Topic.CHAT, "Begin the conversation with this system message.")
    ] = None,
    max_tokens: Annotated[
        int | None,
        option("max-tokens", Topic.CHAT, "The most tokens in each reply. By default the server decides.", min=1),
    ] = None,
    temperature: Annotated[
        float | None,
        option(
            "temperature",
            Topic.CHAT,
            "The sampling temperature, where 0 always takes the likeliest token. By default the server decides.",
            min=0,
        ),
    ] = None,
    quick: Annotated[
        str | None,
        typer.Option(
            "--quick", "-q", help="Send this one message, print the reply and exit.", rich_help_panel=Topic.CHAT.value
        ),
    ] = None,
) -> None:
    """Chat with a running server in the terminal."""
    from stagewise._chat import TerminalChat
    from stagewise._client import ApiClient

    chat = TerminalChat(ApiClient(url, api_key), system_prompt, max_tokens, temperature)
    if quick:
        chat.send(quick)
    else:
        chat.converse()


app.command("bench")(bench)
