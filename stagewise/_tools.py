"""The commands that look at a running cluster."""

import json
from typing import Annotated

import typer

from stagewise._chat import Chat
from stagewise._client import Client
from stagewise._options import DEFAULT_URL, ApiKey, Url, option, with_credentials
from stagewise_proto.channels import Address, parse_addresses
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError

app = typer.Typer()


@app.command("status")
def _show_status(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print /status as it is.")] = False,
) -> None:
    """Show what a router is running. Exits with 1 unless it is serving."""
    from stagewise import _status

    status = Client(url, api_key).get("status")
    if not (isinstance(status, dict) and {"state", "stages", "events"} <= status.keys()):
        raise StagewiseError(f"{url} is not a Stagewise router. Check --url.")
    if as_json:
        print(json.dumps(status, indent=2))
    else:
        _status.show(status)
    raise typer.Exit(status["state"] != "serving")


@app.command("doctor")
@with_credentials
def _doctor(
    credentials: Credentials,
    stage: Annotated[list[str] | None, option("stage", "As for the router. Default: ask the one at --url.")] = None,
    spare: Annotated[list[str] | None, option("spare", "As for the router.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Check every host and link, from here. Exits with 1 if it finds a fault."""
    from stagewise._doctor import Doctor

    stages, spares = parse_addresses(stage or []), parse_addresses(spare or [])
    if not stages:
        try:
            status = Client(url, api_key).get("status")
        except StagewiseError as error:
            raise StagewiseError(f"{error} Or name the stages with --stage.") from error
        stages, spares = ([Address.parse(each["address"]) for each in status[role]] for role in ("stages", "spares"))
    raise typer.Exit(not Doctor(stages, spares, credentials).examine())


@app.command("chat")
def _chat(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    system_prompt: Annotated[str | None, option("system-prompt", "Begins the conversation.")] = None,
    quick: Annotated[str | None, typer.Option("--quick", "-q", help="Send this one message, and leave.")] = None,
) -> None:
    """Talk to a running server."""
    chat = Chat(Client(url, api_key), system_prompt)
    if quick:
        chat.say(quick)
    else:
        chat.converse()
