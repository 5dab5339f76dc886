"""Gathers a command's flags from its command line, variables and config files, and hands them to Typer.

The command line overrides the variables, and those override the files. Typer reads the variables itself, and checks
every value.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from stagewise._arguments import typed_line, vllm_table, vllm_translation, vllm_variables
from stagewise._arguments.given import MODEL_MAY_BE_KEY, ON, SECRET_FLAGS, Arity, GivenFlag, Notify
from stagewise._arguments.spellings import CommandFlags
from stagewise._arguments.typed_line import TypedLine
from stagewise._variables import VLLM_API_KEY
from stagewise_proto.credentials import check_secret
from stagewise_proto.errors import StagewiseError


def prepare(
    arguments: Sequence[str], commands: Mapping[str, Any], environment: MutableMapping[str, str], notify: Notify
) -> list[str]:
    """Return the arguments in the form that Typer's `commands` take, and change `environment` where a flag asks."""
    if not arguments or arguments[0] not in commands:
        return list(arguments)
    command, *words = arguments
    known = CommandFlags(commands[command])
    line = typed_line.read(words, known)
    flags = line.flags
    if known.takes_model:
        flags = _with_files_and_vllm_flags(command, line, commands, environment, notify)

    prepared = [command, *line.unknown]
    if line.model_may_be_key:
        prepared.append(MODEL_MAY_BE_KEY)
    positionals = list(line.positionals)
    for flag in _drop_overridden(flags, known, notify):
        if flag.name == "--model" and known.takes_model:
            positionals.append(flag.value)
        elif flag.name not in known.arities:
            continue  # It is the opposite of one of vLLM's switches, and `plan` has no use for it.
        elif known.arities[flag.name] is not Arity.SWITCH:
            prepared.append(f"{flag.name}={flag.value}")
        elif flag.value == ON:
            prepared.append(flag.name)
        elif variable := known.variables.get(flag.name):
            environment.pop(variable, None)  # A switch is off unless its variable turns it on.
    if len(positionals) > known.max_positionals and not line.unknown:
        _refuse_stray_secret(line)
    return [*prepared, "--", *positionals]


def _refuse_stray_secret(line: TypedLine) -> None:
    """Refuse a line that has too many words, if one of them may be a secret. Typer's own error would quote them."""
    for name in SECRET_FLAGS:
        if line.values(name):
            raise StagewiseError(
                f"The command line has a word that belongs to no flag. It is not shown, as it may be meant for {name}. "
                "Remove it, or put its flag before it."
            )


def _with_files_and_vllm_flags(
    command: str, line: TypedLine, commands: Mapping[str, Any], environment: MutableMapping[str, str], notify: Notify
) -> list[GivenFlag]:
    """Return all the flags of a command that takes a MODEL, in our own terms."""
    known = CommandFlags(commands[command])
    saved = _read_config_files(command, line, commands, environment)
    line.find_model_after_list(file_names_model=any(flag.name == "--model" for flag in saved))
    flags = _drop_overridden([*_still_in_force(saved, line, known, environment, notify), *line.flags], known, notify)
    flags += _lists_from_variables(flags, known, environment)
    if "--api-key" in known.arities:
        flags = _with_every_key(flags, known, environment, notify)
    for notice in vllm_variables.notices(environment):
        notify(notice)
    model = next(iter(line.positionals), None) or dict(flags).get("--model") or environment.get("STAGEWISE_MODEL")
    return vllm_translation.translate(command, flags, model, environment, notify)


def _read_config_files(
    command: str, line: TypedLine, commands: Mapping[str, Any], environment: Mapping[str, str]
) -> list[GivenFlag]:
    paths = line.values("--config")
    if "" in paths:  # The file that was meant may hold the API key.
        raise StagewiseError("--config is empty. Give a file's name, or leave the flag out.")
    if not paths and "STAGEWISE_CONFIG" in environment:
        paths = [environment["STAGEWISE_CONFIG"]]
    if not paths:
        return []
    from stagewise._arguments import config_file  # Only a command with a file pays for importing PyYAML.

    # `plan` takes the file of the server that it plans for, and so passes over the flags that it has no use for.
    others = [CommandFlags(commands[name]) for name in ("serve", "router")] if command == "plan" else []
    known = CommandFlags(commands[command])
    return [flag for path in paths for flag in config_file.read(path, known, others)]


def _still_in_force(
    saved: Sequence[GivenFlag], line: TypedLine, known: CommandFlags, environment: Mapping[str, str], notify: Notify
) -> list[GivenFlag]:
    """Return those of the config files' flags that neither the command line nor a variable overrides."""
    overriding = {name: variable for name, variable in known.variables.items() if variable in environment}
    overriding |= {flag.name: "the command line" for flag in line.flags}
    if line.positionals:
        overriding["--model"] = "the command line"
    if "--stages" in overriding:
        overriding[vllm_table.PIPELINE_PARALLEL] = overriding["--stages"]
    for flag in saved:
        if flag.name in overriding:
            notify(f"{flag.name} in the config file is overridden by {overriding[flag.name]}.")
    return [flag for flag in saved if flag.name not in overriding]


def _drop_overridden(flags: Sequence[GivenFlag], known: CommandFlags, notify: Notify) -> list[GivenFlag]:
    """Keep only the last value of each flag that takes one. The notice quotes no value, as that may be a secret."""
    last_values = dict(flags)
    kept = []
    for flag in flags:
        if known.arities.get(flag.name) in (Arity.REPEATABLE, Arity.LIST):
            kept.append(flag)
        elif flag.value != last_values[flag.name]:
            notify(f"{flag.name} is given more than once, and only its last value counts.")
        elif flag not in kept:
            kept.append(flag)
    return kept


def _lists_from_variables(
    flags: Sequence[GivenFlag], known: CommandFlags, environment: Mapping[str, str]
) -> list[GivenFlag]:
    """Return the list flags that only a variable sets. It holds one key or name, which Typer would cut at spaces."""
    given = dict(flags)
    return [
        GivenFlag(name, environment[variable])
        for name, variable in known.variables.items()
        if known.arities[name] is Arity.LIST and name not in given and variable in environment
    ]


def _with_every_key(
    flags: Sequence[GivenFlag], known: CommandFlags, environment: Mapping[str, str], notify: Notify
) -> list[GivenFlag]:
    """Add the key in VLLM_API_KEY to the flags, and give notice wherever the keys may not be the expected ones."""
    keys = [flag.value for flag in flags if flag.name == "--api-key"]
    variable = known.variables["--api-key"]
    if variable in environment and environment[variable] not in keys:
        notify(f"{variable} is overridden by the command line, so its key is refused.")
    if vllm_key := environment.get(VLLM_API_KEY):
        check_secret(vllm_key, VLLM_API_KEY)
        if any(keys) and vllm_key not in keys:
            notify(f"The key in {VLLM_API_KEY} is accepted too. Unset that variable if it should not be.")
        return [*flags, GivenFlag("--api-key", vllm_key)]
    has_key_file = known.variables.get("--api-keys-file") in environment or any(
        flag.name == "--api-keys-file" for flag in flags
    )
    if keys and not any(keys) and not has_key_file:
        notify("--api-key is empty, so the API asks for no key.")
    return list(flags)
