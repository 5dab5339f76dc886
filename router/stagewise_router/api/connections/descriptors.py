"""Shares out the process's file descriptors, of which every connection takes one."""

import logging
import math
import resource
from dataclasses import replace

from stagewise_router.api.connections.client_limits import ClientLimits
from stagewise_router.settings import RouterSettings

_log = logging.getLogger(__name__)
# The soft limit is not simply raised to the hard one, which can be a billion, because child processes inherit it.
_MIN_WANTED_DESCRIPTORS = 65536
_CLIENTS_SHARE = 0.75  # The rest are for the stages' connections, files and child processes.


def fit_to_descriptors(limits: ClientLimits, settings: RouterSettings) -> ClientLimits:
    """Return `limits` with as many connections as a router needs, as far as its descriptors allow."""
    # Every request that the router admits needs a connection, and so do those that it has to refuse meanwhile.
    http = max(limits.http_connections, 2 * (settings.max_num_seqs + settings.max_queued_requests))
    rpc = 0 if settings.grpc_port is None else limits.rpc_connections
    return share_descriptors(limits, http, rpc)


def share_descriptors(limits: ClientLimits, http: int, rpc: int) -> ClientLimits:
    """Raise the soft limit on descriptors, and return `limits` with these numbers of connections if they fit."""
    wanted = max(_MIN_WANTED_DESCRIPTORS, math.ceil((http + rpc) / _CLIENTS_SHARE))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    descriptors = max(soft, min(hard, wanted))
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, hard))

    available = int(_CLIENTS_SHARE * descriptors)
    if available < http + rpc:
        rpc = rpc * available // (http + rpc)
        http = available - rpc
        _log.warning(
            "This process may open only %d files, so it will hold at most %d HTTP connections. "
            "Raise the hard limit, with `ulimit -Hn` or Docker's --ulimit nofile.",
            descriptors, http,
        )  # fmt: skip
    return replace(limits, http_connections=http, rpc_connections=rpc)
