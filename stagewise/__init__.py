"""Stagewise serves one language model from several hosts. Its interface is the `stagewise` command."""

import os

from stagewise_proto import VERSION as __version__

__all__ = ["__version__"]

# gRPC reads this when it is first imported. Its own log lines only repeat errors that we explain.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
