"""Starts the stages of `stagewise serve` and `stagewise node` on this machine, and sees that none outlives it."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from stagewise import _variables
from stagewise._stage_ranks import StageCommand, StageRanks
from stagewise_proto.channels import Address

_DRAIN_POLL_SECONDS = 0.05


class LocalStages:
    """Stages that run as children of this process. It is the router's `StageSupplier` under `stagewise serve`."""

    def __init__(self, commands: Sequence[StageCommand], token: str | None) -> None:
        self._commands = commands
        # If set, this takes the reason why the stages' ranks cannot serve, and returns stages to start in their place.
        self.fallback: Callable[[str], Sequence[StageCommand]] | None = None
        self._stages: list[StageRanks] = []
        self._addresses: list[Address] = []
        # A stage must take its settings from its flags, and not from variables that were meant for this process.
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith(_variables.PREFIX)
        }
        if token:
            self._environment["STAGEWISE_TOKEN"] = token

    def start_all(self) -> None:
        """Start every stage, without waiting for it to listen."""
        for command in self._commands:
            self._stages.append(StageRanks(command, command.listen, self._environment))

    def drain_all(self, timeout: float) -> None:
        """Tell every stage to exit once its router can do without it, and wait up to `timeout` seconds for that."""
        for stage in self._stages:
            stage.drain()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not all(stage.describe_exit() for stage in self._stages):
            time.sleep(_DRAIN_POLL_SECONDS)

    def kill_all(self) -> None:
        """Kill every stage and wait until it is gone."""
        for stage in self._stages:
            stage.kill()

    def fall_back(self, reason: str) -> bool:
        """Replace the stages by those of `fallback`, and say whether there were any. That happens once at most."""
        fallback, self.fallback = self.fallback, None
        if fallback is None:
            return False
        self.kill_all()
        self._commands, self._stages, self._addresses = fallback(reason), [], []
        self.start_all()
        return True

    def addresses(self) -> list[Address]:
        """Wait until every stage has first listened, and return their addresses."""
        self._addresses = self._addresses or [stage.wait_for_address() for stage in self._stages]
        return self._addresses

    def spares(self) -> Sequence[Address]:
        """Return no addresses: local stages have no spares."""
        return ()

    def describe_exit(self) -> str | None:
        """Say how the first stage that has exited did so, or return None if all are running."""
        return next(filter(None, (stage.describe_exit() for stage in self._stages)), None)

    def has_failure(self) -> bool:
        """Say whether some stage has exited without being told to."""
        return any(stage.describe_exit() and not stage.has_drained() for stage in self._stages)

    def restart_exited(self) -> None:
        """Start all ranks of each stage again of which any has exited, at the address that the stage had."""
        for index, stage in enumerate(self._stages):
            if stage.describe_exit():
                stage.kill()
                self._stages[index] = StageRanks(self._commands[index], self._addresses[index], self._environment)


@dataclass(frozen=True)
class RemoteStages:
    """Stages that their own hosts start. It is the router's `StageSupplier` under `stagewise router`."""

    ring_addresses: Sequence[Address]
    spare_addresses: Sequence[Address]

    def addresses(self) -> Sequence[Address]:
        """Return the addresses that --stage gave."""
        return self.ring_addresses

    def spares(self) -> Sequence[Address]:
        """Return the addresses that --spare gave."""
        return self.spare_addresses

    def describe_exit(self) -> str | None:
        """Return None, since this host cannot see the processes of another."""
        return None

    def has_failure(self) -> bool:
        """Return False, for the same reason."""
        return False

    def restart_exited(self) -> None:
        """Do nothing, since a remote stage is restarted by its own host."""

    def fall_back(self, reason: str) -> bool:
        """Return False, since only its own host can change a remote stage."""
        return False


@contextmanager
def launch(commands: Sequence[StageCommand], token: str | None) -> Iterator[LocalStages]:
    """Start the stages, and kill them when the block ends."""
    stages = LocalStages(commands, token)
    try:
        stages.start_all()
        yield stages
    finally:
        stages.kill_all()
