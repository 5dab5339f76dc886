"""Knows the flags of one command, and the other ways to spell them."""

import math
from typing import Any, Final, NamedTuple

from stagewise._arguments import vllm_table
from stagewise._arguments.given import OFF, ON, Arity, GivenFlag
from stagewise_proto.errors import StagewiseError

# The commands that take a MODEL. A command line or config file of `vllm serve` works with each.
_MODEL_COMMANDS: Final = "serve", "router", "plan"
# Those of our repeatable flags that take several values in a row, as they do in vLLM.
_LISTS: Final = "--api-key", "--served-model-name", "--allowed-media-domains"
_ANY_NUMBER: Final = -1  # Typer's `nargs` for an argument that takes any number of words.
_YES: Final = "true", "yes", "on", "1"
_NO: Final = "false", "no", "off", "0"


def is_yes_or_no(word: str) -> bool:
    """Say whether a word can be the value of a switch."""
    return word.lower() in _YES + _NO


class KnownFlag(NamedTuple):
    """What one spelling stands for."""

    name: str
    arity: Arity
    negated: bool = False  # The spelling means the opposite of the switch `name`.

    def given(self, value: str) -> GivenFlag:
        """Return the flag with this value, which for a switch must say yes or no."""
        if self.arity is not Arity.SWITCH:
            return GivenFlag(self.name, value)
        if not is_yes_or_no(value):
            raise StagewiseError(f"{self.name} is either true or false, and cannot be {value!r}.")
        says_yes = value.lower() in _YES
        return GivenFlag(self.name, OFF if says_yes == self.negated else ON)


class CommandFlags:
    """The flags that one of Typer's commands declares, and vLLM's too if it takes a MODEL."""

    def __init__(self, command: Any) -> None:
        self.takes_model = command.name in _MODEL_COMMANDS
        counts = [parameter.nargs for parameter in command.params if parameter.param_type_name == "argument"]
        self.max_positionals = math.inf if _ANY_NUMBER in counts else sum(counts)
        self.variables: dict[str, str] = {}  # For each flag that a variable can set, the variable's name.
        self.arities: dict[str, Arity] = {}
        self._aliases: dict[str, str] = {}
        self._opposites: dict[str, str] = {}
        if self.takes_model:
            self.arities |= vllm_table.ARITIES
            self._aliases |= vllm_table.ALIASES
            self._opposites |= vllm_table.OPPOSITES
            self.variables["--model"] = "STAGEWISE_MODEL"
        for parameter in command.params:
            name, *other_spellings = parameter.opts
            if name.startswith("--"):
                self.arities[name] = _arity(name, parameter)
                self._aliases |= dict.fromkeys(other_spellings, name)
                if parameter.envvar:
                    self.variables[name] = parameter.envvar

    def find(self, spelling: str) -> KnownFlag | None:
        """Return the flag that a spelling stands for, or None if the command has no such flag.

        As in vLLM, underscores may stand for dashes, `--no-` negates a switch, and `--flag.key` sets one key of a
        flag that takes a JSON object.
        """
        name, dot, key = spelling.partition(".")
        name = name.replace("_", "-")
        name = self._aliases.get(name, name)
        if dot:
            takes_json = name in vllm_table.RULES or name in vllm_table.JSON_FLAGS
            return KnownFlag(f"{name}.{key}", Arity.ONE) if takes_json and name in self.arities else None
        if name in self.arities:
            return KnownFlag(name, self.arities[name])
        if name in self._opposites:
            return KnownFlag(self._opposites[name], Arity.SWITCH, negated=True)
        if name.startswith("--no-"):
            switch = self.find(name.replace("--no-", "--", 1))
            if switch and switch.arity is Arity.SWITCH:
                return switch._replace(negated=not switch.negated)
        return None


def _arity(name: str, parameter: Any) -> Arity:
    if parameter.is_flag:
        return Arity.SWITCH
    if parameter.multiple:
        return Arity.LIST if name in _LISTS else Arity.REPEATABLE
    return Arity.ONE
