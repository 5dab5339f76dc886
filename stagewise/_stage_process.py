"""`stagewise stage`: runs a stage server, or one rank of one, in this process."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from stagewise import _assignment
from stagewise._flags.stage_flags import StageFlags
from stagewise._stage_ranks import READY_PREFIX
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError
from stagewise_stage.group.rank_setup import NO_COLLECTIVES_STATUS, CollectivesUnavailable, RankSetup

_log = logging.getLogger(__name__)


def run(flags: StageFlags, credentials: Credentials) -> None:
    """Serve as a stage of one rank, until the process is told to stop."""
    _serve(flags, credentials, None, supervised=False, announce=_log.info)


def run_supervised(
    flags: StageFlags, credentials: Credentials, setup: RankSetup | None, quiet: bool, report_to: int
) -> None:
    """Serve as a child of the launcher, and exit with it.

    The launcher reads one message from the descriptor `report_to`: the stage's address, or the reason why it cannot
    start. A `quiet` stage leaves it to its router to log its progress.
    """
    if quiet:
        logging.getLogger("stagewise_stage.rpc.stage_service").setLevel(logging.ERROR)
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def announce(message: str) -> None:
        with os.fdopen(report_to, "w") as to_launcher:
            print(message, file=to_launcher)

    try:
        _serve(flags, credentials, setup, supervised=True, announce=announce)
    except StagewiseError as error:
        announce(str(error))
        os._exit(NO_COLLECTIVES_STATUS if isinstance(error, CollectivesUnavailable) else 1)
    except (EOFError, ConnectionError):  # Another rank could not start, and has said why.
        os._exit(0)


def _serve(
    flags: StageFlags,
    credentials: Credentials,
    setup: RankSetup | None,
    supervised: bool,
    announce: Callable[[str], None],
) -> None:
    signal.signal(signal.SIGINT, _exit_now)
    signal.signal(signal.SIGTERM, _exit_now)

    cores = _assignment.usable_cores()
    threads = flags.threads or cores
    stage_threads = setup.stage_threads if setup else threads
    takes_every_core = stage_threads > 1 and stage_threads >= cores
    if setup and takes_every_core and flags.device == "cpu":
        _assignment.keep_to_own_cores(setup.rank, setup.ranks)

    from stagewise_stage.group.follower import Follower
    from stagewise_stage.group.own_rank import OwnRank
    from stagewise_stage.rpc import grpc_server
    from stagewise_stage.rpc.farewell import Farewell
    from stagewise_stage.rpc.stage_service import StageSettings

    if setup and setup.rank > 0:
        signal.signal(signal.SIGTERM, _carry_on)  # Rank 0 drains the stage, and the others exit when it does.
        Follower(OwnRank(flags.device, threads, takes_every_core, setup)).run()
    settings = StageSettings(
        flags.listen,
        flags.device,
        threads,
        flags.layers,
        flags.advertise,
        flags.attention_backend,
        credentials,
        flags.metrics_port,
        takes_every_core=takes_every_core,
        kernel_check=flags.kernel_check,
        supervised=supervised,
        rank_setup=setup,
        expert_parallel=flags.expert_parallel,
    )
    farewell = Farewell()
    server, address = grpc_server.start(settings, farewell)

    def drain_and_exit(*_: object) -> NoReturn:
        # systemd signals every process of a service, so a launcher's child gets one SIGTERM twice.
        signal.signal(signal.SIGTERM, _carry_on if supervised else _exit_now)
        farewell.leave(flags.drain_timeout)  # This blocks only the main thread, which has nothing else to do.
        _exit_now()

    signal.signal(signal.SIGTERM, drain_and_exit)
    announce(f"{READY_PREFIX}{address}")
    server.wait_for_termination()


def _exit_now(*_: object) -> NoReturn:
    """End the process. An orderly exit would wait for threads that are inside a kernel or a download."""
    os._exit(0)


def _carry_on(*_: object) -> None:
    """Ignore a signal. Unlike SIG_IGN, this is not inherited by the compilers that the stage starts."""


def _exit_with_parent() -> None:
    """Exit as soon as standard input closes, which it does however the parent process ends."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)
