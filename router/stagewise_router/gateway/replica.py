"""One router as a gateway sees it, and the probes that keep that view up to date."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import StrEnum
from http import HTTPStatus
from typing import NoReturn

import aiohttp
from pydantic import BaseModel, ValidationError
from yarl import URL

from stagewise_proto.channels import Address
from stagewise_router.api.relay.relay_frames import REPLICA_PATH
from stagewise_router.gateway.gateway_settings import RouterUrl
from stagewise_router.gateway.replica_choice import ReplicaUsage

_log = logging.getLogger(__name__)

_PROBE_SECONDS = 0.25
_LEAST_SECONDS_BETWEEN_PROBES = 0.02  # However many requests fail.
_OVERDUE_SECONDS = 1  # A router that has not answered for this long gets no new requests until it does.
_MOST_REPORT_BYTES = 1 << 16
# Most recoveries are over sooner than another router could compute the prompts again.
_RECOVERY_PATIENCE_SECONDS = 2


class ReplicaState(StrEnum):
    """What a router says of itself, or DOWN if it does not answer."""

    DOWN = "down"
    STARTING = "starting"
    SERVING = "serving"
    RECOVERING = "recovering"
    DRAINING = "draining"

    @classmethod
    def _missing_(cls, value: object) -> "ReplicaState":
        """Take a state of a later release for one in which the router keeps its requests, and gets no more."""
        return cls.STARTING


class _ProbeAnswer(BaseModel):
    """A router's answer to a probe."""

    id: str
    models: tuple[str, ...]
    state: ReplicaState
    requests: int
    vocabulary: str = ""


class Replica:
    """One router. It keeps the names of its model while it is down, so that requests for those can wait for it."""

    def __init__(self, listed: RouterUrl, ip: str, session: aiohttp.ClientSession, timeout: float) -> None:
        self.url = str(replace(listed, address=Address(ip, listed.address.port)))
        self.usage = ReplicaUsage(self.url)
        self.state = ReplicaState.DOWN
        self.problem = "it has not been probed yet"  # Why it is down, while it is.
        self.id = ""  # It changes when the router restarts.
        self.models: tuple[str, ...] = ()
        self.period = 0  # This goes up whenever the state or the id changes.
        self.last_served = time.monotonic()
        self.watchers: set[Callable[[], None]] = set()  # Each is called after every probe.
        self._listed = listed
        self._vocabulary = ""
        self._session = session
        self.timeout = timeout
        self._last_answer = time.monotonic()
        self._doubts = 0
        self._settled_doubts = 0
        self._probe_is_wanted = asyncio.Event()

    @property
    def is_doubted(self) -> bool:
        """Whether its state may be out of date: a request has failed on it since the last probe, or one is overdue."""
        is_overdue = self.state is not ReplicaState.DOWN and time.monotonic() > self._last_answer + _OVERDUE_SECONDS
        return is_overdue or self._doubts > self._settled_doubts

    @property
    def is_silent(self) -> bool:
        """Whether it has not answered for so long that it must be frozen or cut off."""
        return self.state is ReplicaState.DOWN and time.monotonic() >= self._last_answer + self.timeout

    @property
    def should_be_left(self) -> bool:
        """Whether its requests would be better off on another router."""
        if self.state is ReplicaState.RECOVERING:
            return time.monotonic() > self.last_served + _RECOVERY_PATIENCE_SECONDS
        return self.state is ReplicaState.DRAINING

    def doubt(self) -> None:
        """Note that a request has failed on it, and probe it again at once."""
        self._doubts += 1
        self._probe_is_wanted.set()

    def is_like(self, other: "Replica") -> bool:
        """Say whether it can resume the replies of another replica of its model."""
        return self._vocabulary == other._vocabulary

    async def request(
        self, method: str, target: str, headers: Iterable[tuple[str, str]] = (), body: bytes | None = None
    ) -> aiohttp.ClientResponse:
        """Send a request, and return the response with its body unread. `target` goes out just as it is."""
        return await self._session.request(
            method,
            URL(self.url + target, encoded=True),
            headers=[("host", str(self._listed.address)), *headers],
            data=body or None,
            allow_redirects=False,
            server_hostname=self._listed.address.host if self._listed.scheme == "https" else None,
        )

    async def keep_probing(self, on_probe: Callable[[], None]) -> NoReturn:
        """Probe the router for ever."""
        while True:
            await asyncio.sleep(_LEAST_SECONDS_BETWEEN_PROBES)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_SECONDS):
                    await self._probe_is_wanted.wait()
            await self.probe()
            on_probe()

    async def probe(self) -> None:
        """Ask the router how it is, and tell the watchers."""
        self._probe_is_wanted.clear()
        doubts = self._doubts
        outcome = await self._ask()
        if isinstance(outcome, _ProbeAnswer):
            self._take_report(outcome)
        else:
            self._take_problem(outcome)
        self._settled_doubts = doubts
        for watcher in list(self.watchers):
            watcher()

    async def _ask(self) -> _ProbeAnswer | str:
        """Return the router's report, or the reason why there is none."""
        try:
            async with asyncio.timeout(self.timeout), await self.request("GET", REPLICA_PATH) as response:
                if response.status != HTTPStatus.OK:
                    return f"{REPLICA_PATH} answers {response.status}, so it is no router, or one of an older release"
                body = b""
                while len(body) < _MOST_REPORT_BYTES and (data := await response.content.readany()):
                    body += data
                return _ProbeAnswer.model_validate_json(body)
        except TimeoutError:
            return f"it has not answered in {self.timeout:g} s"
        except ValidationError:
            return f"its {REPLICA_PATH} is not that of a router"
        except aiohttp.ClientError as error:
            return str(error) or type(error).__name__

    def _take_report(self, report: _ProbeAnswer) -> None:
        if (report.id, report.state) != (self.id, self.state):
            self.period += 1
            _log.info("The router at %s is %s, with the model %r", self.url, report.state, ", ".join(report.models))
        if report.id != self.id:
            self.usage.prefixes.clear()
        self.id, self.state, self.models, self.problem = report.id, report.state, report.models, ""
        self._vocabulary = report.vocabulary
        self.usage.other_requests = max(0, report.requests - self.usage.own_requests)
        self._last_answer = time.monotonic()
        if report.state is ReplicaState.SERVING:
            self.last_served = self._last_answer

    def _take_problem(self, problem: str) -> None:
        if self.state is not ReplicaState.DOWN or not self.period:
            self.period += 1
            is_expected = self.state is ReplicaState.DRAINING
            _log.log(
                logging.INFO if is_expected else logging.WARNING, "The router at %s is down: %s", self.url, problem
            )
        self.state, self.problem = ReplicaState.DOWN, problem
