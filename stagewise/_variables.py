"""STAGEWISE_* variables as people write them. Not every way of setting one drops quotes or a carriage return."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence

from stagewise_proto.errors import StagewiseError

PREFIX = "STAGEWISE_"
_SECRETS = "STAGEWISE_TOKEN", "STAGEWISE_API_KEY"
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'|\u201c(.*)\u201d|\u2018(.*)\u2019""", re.DOTALL)


def name_of(flag: str) -> str:
    return PREFIX + flag.removeprefix("--").upper().replace("-", "_")


def tidy(environment: MutableMapping[str, str]) -> None:
    """Drop white space and quotes around values. An empty value counts as none."""
    for name, raw in [each for each in environment.items() if each[0].startswith(PREFIX)]:
        quoted = _QUOTED.fullmatch(raw.strip())
        if value := ("".join(quoted.groups("")) if quoted else raw).strip():
            environment[name] = value
        elif name in _SECRETS and raw.strip("\r\n"):  # Compose takes it for a secret, and opens the port.
            raise StagewiseError(f"{name} holds only spaces or quotes. Give it a secret, or remove it.")
        else:
            del environment[name]


def misspelt(environment: Mapping[str, str], known: Collection[str]) -> Iterator[str]:
    for name in environment:
        if name.upper().startswith(PREFIX) and name not in known:
            guess = difflib.get_close_matches(name.upper(), known, 1, cutoff=0.9)
            yield f"{name} is not a setting, and has no effect." + "".join(f" Did you mean {each}?" for each in guess)


def explain(message: str, environment: Mapping[str, str], arguments: Sequence[str]) -> str:
    """Messages speak of flags. Add the variables that those came from."""
    typed = {argument.partition("=")[0] for argument in arguments}
    flags = [flag for flag in re.findall(r"--[a-z][a-z-]*", message) if flag not in typed]
    names = [name for name in dict.fromkeys(map(name_of, flags)) if name in environment]
    if (model := environment.get(name_of("model"))) and message.startswith(model):
        names.append(name_of("model"))
    return f"{message} (Set here by {', '.join(names)}.)" if names else message
