"""How far a Load has got."""

from collections.abc import Callable

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb


class Progress:
    """Written by the thread that loads, and read by any."""

    def __init__(self, wanted: Callable[[], bool] = lambda: True) -> None:
        self._wanted = wanted
        self._phase, self._total = "", 0
        self.done = 0

    def begin(self, phase: str, total: int) -> None:
        self._phase, self._total, self.done = phase, total, 0

    def stop_if_unwanted(self) -> None:
        if not self._wanted():
            raise StagewiseError("The router went away during the load.")

    def report(self) -> pb.Progress:
        return pb.Progress(phase=self._phase, done_bytes=min(self.done, self._total), total_bytes=self._total)
