"""Declares flags for Typer, one at a time or as a bundle that builds one object."""

import functools
import inspect
from collections.abc import Callable, Collection
from enum import StrEnum
from typing import Any, TypeVar

import typer

from stagewise import _variables
from stagewise_proto.errors import StagewiseError

_Given = TypeVar("_Given")
_Value = TypeVar("_Value")
_Command = Callable[..., None]


class Topic(StrEnum):
    """The headings under which `--help` groups the flags."""

    STAGES = "Stages"
    NETWORK = "Network"
    MODEL = "Model"
    MEMORY = "Memory"
    SCHEDULING = "Scheduling"
    KERNELS = "Kernels"
    CHAT = "Chat and sampling"
    IMAGES = "Images"
    RECOVERY = "Recovery and shutdown"
    LOGS = "Logs and monitoring"
    SECURITY = "Security"
    SERVER = "Server"
    WORKLOAD = "Workload"
    OUTPUT = "Output"


def option(name: str, topic: Topic, meaning: str, *spellings: str, **constraints: Any) -> Any:
    """Declare the flag `--name`, which can also be set as a STAGEWISE_* variable."""
    variable = _variables.name_of(name)
    return typer.Option(
        f"--{name}", *spellings, envvar=variable, help=meaning, rich_help_panel=topic.value, **constraints
    )


def parse_flag(flag: str, parse: Callable[[_Given], _Value], given: _Given) -> _Value:
    """Return `parse(given)`. If that fails, make sure that the error names the flag."""
    try:
        return parse(given)
    except StagewiseError as error:
        message = str(error) if flag in str(error) else f"{flag}: {error}"
        raise StagewiseError(message) from error


def bundle(parameter: str, build: Callable[..., object], only: Collection[str] = ()) -> Callable[[_Command], _Command]:
    """Return a decorator that gives a command the flags which `build` declares as its parameters.

    The command does not see those flags. It receives what `build` makes of them, as its argument `parameter`.
    If `only` names some parameters of `build`, just those become flags, and the others keep their defaults.
    """
    declared = inspect.signature(build).parameters
    bundled = {name: each for name, each in declared.items() if name in only or not only}

    def decorate(command: _Command) -> _Command:
        own = [each for name, each in inspect.signature(command).parameters.items() if name != parameter]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *bundled.values())]

        @functools.wraps(command)
        def run(**flags: Any) -> None:
            built = build(**{name: flags.pop(name) for name in bundled})
            command(**{parameter: built}, **flags)

        # Typer finds a command's flags in these two attributes.
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate
