"""Tells a client and the operator which fields of a request had no effect, or refuses such a request."""

import logging
from collections.abc import Iterable
from urllib.parse import quote

from stagewise_router.api.api_errors import ApiError

IGNORED_HEADER = "x-stagewise-ignored"

_log = logging.getLogger(__name__)
# The name of an unknown field is the client's own text, so these bound what it can put in a header and in the log.
_MAX_NAME_CHARACTERS = 64
_MAX_NAMES_IN_HEADER = 16
_MAX_NAMES_LOGGED = 256


class IgnoredFields:
    """Applies the router's rule for hints and unknown fields, and remembers which ones it has logged."""

    def __init__(self, is_strict: bool) -> None:
        self.is_strict = is_strict
        self._logged: set[str] = set()

    def report(self, names: Iterable[str]) -> dict[str, str]:
        """Log the names that are new, and return the response's header for all. Under the strict rule, raise a 400."""
        shown: list[str] = []
        for name in names:
            name = name[:_MAX_NAME_CHARACTERS]
            if self.is_strict:
                raise ApiError(f"{name} is not supported. Leave it out.", param=name)
            if (escaped := quote(name, safe="")[:_MAX_NAME_CHARACTERS]) not in shown:
                shown.append(escaped)
                self._log_once(escaped)
            if len(shown) == _MAX_NAMES_IN_HEADER:
                break
        return {IGNORED_HEADER: ", ".join(shown)} if shown else {}

    def _log_once(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < _MAX_NAMES_LOGGED:
            self._logged.add(name)
            _log.info("A request's field '%s' was not honoured as given. --strict-requests refuses such fields.", name)
