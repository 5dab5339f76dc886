"""The processes of one local stage: one for each of its ranks. They start together, and they end together."""

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TextIO

import psutil

from stagewise import _logs
from stagewise._assignment import PYTHON, START_SECONDS, StageDevices
from stagewise_proto.channels import Address
from stagewise_proto.errors import StagewiseError
from stagewise_stage.group.rank_setup import NO_COLLECTIVES_STATUS, CollectivesUnavailable, RankSetup

# A stage that has started reports this, followed by its address.
READY_PREFIX = "listening on "
# A rank that a signal has stopped is replaced after this long. That is well before a router splits the model anew.
_STOPPED_SECONDS = 10
# A killed process is gone at once, unless it is stuck inside a driver. Then waiting longer would not help.
_KILL_SECONDS = 10


@dataclass(frozen=True)
class StageCommand:
    """Says how to start one stage."""

    name: str  # What messages call the stage.
    listen: Address
    devices: StageDevices
    flags: Sequence[str] = ()


class StageRanks:
    """Starts the ranks of one stage as children of this process, and watches them."""

    def __init__(self, command: StageCommand, listen: Address, environment: Mapping[str, str]) -> None:
        self._command = command
        self._stopped_since: dict[int, float] = {}  # By rank.
        self.processes: list[subprocess.Popen[bytes]] = []
        self._reports: list[TextIO] = []  # On each, a rank writes its address or why it cannot start, and closes it.
        with ExitStack() as inherited:
            for rank, setup in enumerate(_setups(command.devices, inherited)):
                reading_end, writing_end = os.pipe()
                inherited.callback(os.close, writing_end)
                self._reports.append(os.fdopen(reading_end))
                self.processes.append(self._start(rank, listen, setup, writing_end, environment))

    def wait_for_address(self) -> Address:
        """Wait until the stage listens, and return its address. If a rank exits instead, raise with its reason."""
        with selectors.DefaultSelector() as selector:
            for rank, report in enumerate(self._reports):
                selector.register(report, selectors.EVENT_READ, rank)
            readable: list[int] = [key.data for key, _ in selector.select(START_SECONDS)]
        if not readable:
            self.kill()
            name = self._command.name
            raise StagewiseError(f"{name} has not started in {START_SECONDS} s. Check its disk and its GPU's driver.")
        reports = {rank: self._reports[rank].read().strip() for rank in readable}
        if reports.get(0, "").startswith(READY_PREFIX):
            return Address.parse(reports[0].removeprefix(READY_PREFIX))
        rank = max(reports, key=lambda rank: len(reports[rank]))  # A rank that only followed another out says nothing.
        status = self.processes[rank].wait()
        if status == NO_COLLECTIVES_STATUS:
            raise CollectivesUnavailable(reports[rank])
        raise StagewiseError(reports[rank] or f"{self._name_of(rank)} exited with status {status} while starting.")

    def describe_exit(self) -> str | None:
        """Say how a rank has exited, or return None if all are running.

        A rank that a signal has kept stopped for too long counts as having exited.
        """
        if self.has_drained():
            return f"{self._command.name} was told to stop, and has."
        statuses = [process.poll() for process in self.processes]
        if -signal.SIGKILL in statuses:
            name = self._name_of(statuses.index(-signal.SIGKILL))
            return f"{name} was killed, perhaps for lack of memory. Free some, or lower --kv-cache-tokens."
        exited = [rank for rank, status in enumerate(statuses) if status is not None]
        if exited:
            rank = next((rank for rank in exited if statuses[rank]), exited[0])  # Those that merely follow exit with 0.
            reason = self._reports[rank].read().strip()
            if not reason or reason.startswith(READY_PREFIX):
                reason = "Its messages, if any, are above."
            return f"{self._name_of(rank)} exited with status {statuses[rank]}. {reason}"
        for rank in range(len(self.processes)):
            if self._stays_stopped(rank):
                return f"{self._name_of(rank)} has been stopped by a signal for {_STOPPED_SECONDS} s."
        return None

    def drain(self) -> None:
        """Tell the stage to exit as soon as its router can do without it."""
        self.processes[0].terminate()

    def has_drained(self) -> bool:
        """Say whether the stage has exited because it was told to. After a fault, some rank's status is not 0."""
        statuses = [process.poll() for process in self.processes]
        return statuses[0] == 0 and not any(statuses)

    def kill(self) -> None:
        """Kill every rank and wait until it is gone. A stage holds nothing that is worth saving."""
        for process in reversed(self.processes):
            process.send_signal(signal.SIGSTOP)  # Otherwise one would report the death of another as a fault.
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # That takes its compilers too.
        for process in self.processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_KILL_SECONDS)

    def _name_of(self, rank: int) -> str:
        return self._command.name if len(self.processes) == 1 else f"{self._command.name}, rank {rank},"

    def _stays_stopped(self, rank: int) -> bool:
        """Say whether a rank has been stopped at every call for `_STOPPED_SECONDS`."""
        if psutil.Process(self.processes[rank].pid).status() != psutil.STATUS_STOPPED:
            self._stopped_since.pop(rank, None)
            return False
        now = time.monotonic()
        return now - self._stopped_since.setdefault(rank, now) >= _STOPPED_SECONDS

    def _start(
        self, rank: int, listen: Address, setup: RankSetup | None, report_to: int, environment: Mapping[str, str]
    ) -> "subprocess.Popen[bytes]":
        flags = ["--listen", str(listen), "--supervised", *self._command.devices.flags(rank), *self._command.flags]
        flags += ["--report-to", str(report_to)]
        descriptors = [report_to]
        if setup:
            flags += ["--rank-setup", json.dumps(setup)]
            descriptors += [setup.store, *setup.links]
        if _logs.is_json():
            flags += ["--log-format", "json"]
        # A rank exits when its standard input closes, which happens even if this process is killed.
        # In a session of its own, it does not see Ctrl-C before the router has told its clients.
        return subprocess.Popen(
            [*PYTHON, "-m", "stagewise", "stage", *flags],
            stdin=subprocess.PIPE,
            stdout=sys.__stderr__,  # NCCL logs there.
            env=environment,
            start_new_session=True,
            pass_fds=descriptors,
        )


def _setups(devices: StageDevices, inherited: ExitStack) -> Sequence[RankSetup | None]:
    """Open what the ranks need to find each other, and return each one's setup. `inherited` closes our own copies."""
    count = len(devices.names)
    if count == 1:
        return [None]
    store = os.memfd_create("stagewise-rendezvous")
    inherited.callback(os.close, store)
    pairs = [[inherited.enter_context(end).fileno() for end in socket.socketpair()] for _ in range(1, count)]
    links = [[near for near, _ in pairs], *([far] for _, far in pairs)]
    return [RankSetup(rank, count, devices.threads, devices.library, store, own) for rank, own in enumerate(links)]
