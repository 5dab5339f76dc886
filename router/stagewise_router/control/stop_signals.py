"""Handles SIGINT and SIGTERM, for a router or a gateway."""

import asyncio
import signal

from stagewise_router.control.watchdog import Watchdog

# Each step of stopping gets this long. By then every request has had its answer, and only its last bytes are left.
STOP_STEP_SECONDS = 1
# The steps take at most five of those, and the last traces less than one. The process is ended after this long,
# wherever it is stuck.
STOP_SECONDS = 6


class StopSignals:
    """Turns signals into events. The first SIGTERM asks for a drain. Ctrl-C, or a second SIGTERM, asks for a stop."""

    def __init__(self, drain_timeout: float, watchdog: Watchdog) -> None:
        self.drain = asyncio.Event()
        self.stop = asyncio.Event()
        self._drain_timeout = drain_timeout
        self._watchdog = watchdog
        self._loop = asyncio.get_running_loop()
        self._is_first = True
        # The loop's own signal handlers would never run if the loop were stuck.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        may_drain = self._is_first and number == signal.SIGTERM
        self._is_first = False
        self._watchdog.exit_within(self._drain_timeout + STOP_SECONDS if may_drain else STOP_SECONDS)
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.drain.set if may_drain else self.stop.set)
