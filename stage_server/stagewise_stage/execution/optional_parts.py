"""What the holders of a drafter and of a vision tower share. A stage can serve without either of those."""

import torch

from stagewise_kernels.tuning.tuner import describe
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.hardware.device import OUT_OF_MEMORY


def explain_error(error: Exception) -> str:
    """Word any error of such a part as a sentence for the router."""
    if isinstance(error, StagewiseError):
        return str(error)
    return OUT_OF_MEMORY if isinstance(error, MemoryError | torch.OutOfMemoryError) else f"{describe(error)}."


def without_router(request: pb.LoadRequest) -> pb.LoadRequest:
    """Return a Load without its sender, so that it equals another router's Load of the same."""
    same = pb.LoadRequest()
    same.CopyFrom(request)
    same.ClearField("router_id")
    return same
