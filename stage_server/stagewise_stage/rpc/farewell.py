"""Lets a stage that has been told to stop go on serving, until its router has moved its layers elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stagewise_proto.v1 import stage_pb2 as pb

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.05


class Farewell:
    """Knows whether a router needs this stage, and whether the stage wants to leave.

    A heartbeat's word holds only as long as its lease, so a router that has died or frozen keeps no stage waiting.
    """

    def __init__(self) -> None:
        self.is_leaving = False  # Every answer to a heartbeat repeats this.
        self._needed_until = 0.0
        self._latest_call: object = None

    @contextmanager
    def listening(self) -> Iterator[Callable[[pb.Beat], None]]:
        """Yield the function that takes each heartbeat of one Watch call."""

        def hear(beat: pb.Beat) -> None:
            self._latest_call = hear
            self._needed_until = time.monotonic() + beat.lease_seconds if beat.is_needed else 0.0

        try:
            yield hear
        finally:
            if self._latest_call is hear:  # A call that was lost may linger until after its successor has begun.
                self._needed_until = 0.0

    def leave(self, timeout: float) -> None:
        """Tell the router that the stage wants to stop. Return once it is not needed, or after `timeout` seconds."""
        self.is_leaving = True
        deadline = time.monotonic() + timeout
        if time.monotonic() < self._needed_until:
            _log.info("Serving until the router lets this stage go, for up to %g s.", timeout)
        while (now := time.monotonic()) < self._needed_until:
            if now >= deadline:
                _log.warning("Stopping after --drain-timeout, although the router still needs this stage.")
                return
            time.sleep(_POLL_SECONDS)
