"""Downloads the files that a Load will need, while the stage goes on serving other layers."""

from collections.abc import Callable

from stagewise_kernels.reference import Ops
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.loader import Loader
from stagewise_stage.progress import Progress
from stagewise_stage.vision.tower_loader import TowerLoader


def fetch_files(
    request: pb.LoadRequest, open_model: Callable[[pb.ModelSpec], tuple[Loader, Ops]], progress: Progress
) -> None:
    """Download a Load's layers, with the vision tower on the first stage and the drafter on the last."""
    loader, ops = open_model(request.model)
    layers = loader.layers(request.layers)
    loader.fetch(layers, ops, progress)
    if request.HasField("tower") and layers.start == 0:
        TowerLoader(loader, request.tower, ops, accelerator=ops.device.type == "cuda").fetch(progress)
    if request.HasField("drafter") and layers.stop == len(loader.layer_shapes):
        drafter, drafter_ops = open_model(request.drafter)
        drafter.fetch(range(len(drafter.layer_shapes)), drafter_ops, progress)
