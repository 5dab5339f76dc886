"""Checks, measures and loads the vision tower of a checkpoint."""

import copy
import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import torch

from stagewise_kernels.reference import Ops
from stagewise_kernels.tuning.tuner import describe
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.loader import Loader
from stagewise_stage.progress import Progress
from stagewise_stage.vision.vision_tower import VisionTower
from stagewise_stage.weights.factory import Weights

# The module and the class of each model_type's adapter. Importing one takes seconds, so only the one in use is.
_ADAPTERS: Final = {
    "idefics3": ("idefics3_tower", "Idefics3Tower"),
    "kimi_k25": ("kimi_k25_tower", "KimiK25Tower"),
    "kimi_k3": ("kimi_k3_tower", "KimiK3Tower"),
    "llama4": ("llama4_tower", "Llama4Tower"),
    "qwen3_5": ("qwen3_5_tower", "Qwen35Tower"),
    "qwen3_5_moe": ("qwen3_5_tower", "Qwen35Tower"),
}
# The host's memory for the embeddings of recent images, unless one image needs more. It holds ten of Llama 4's largest.
_KEPT_BYTES = 256 << 20


class TowerLoader:
    """Makes a model's vision tower without weights, which tells its size. Its methods turn to the checkpoint."""

    def __init__(self, loader: Loader, spec: pb.TowerSpec, ops: Ops, accelerator: bool) -> None:
        self._loader = loader
        self._ops = ops
        with _explaining_the_library():
            self._tower = _new_tower(loader, spec)
        self._tower.stored_tensors(loader.manifest(ops))  # This raises if the checkpoint names none of them.

        dtype = ops.activation_dtype
        token_bytes = loader.config.hidden_size * dtype.itemsize
        self.memory = pb.TowerMemory(
            weight_bytes=sum(parameter.numel() for parameter in self._tower.parameters()) * dtype.itemsize,
            working_bytes=self._tower.working_bytes(spec.most_tokens, dtype) + spec.most_tokens * token_bytes,
            kept_tokens=max(spec.most_tokens, _KEPT_BYTES // token_bytes),
        )
        if not accelerator:
            self.memory.working_bytes += self.memory.kept_tokens * token_bytes

    def check(self) -> pb.CheckTowerReply:
        """Check the tower's tensors from headers alone, and return its size and what is still to download."""
        _, files = self._loader.check_part(self._tower.stored_tensors, self._ops)
        return pb.CheckTowerReply(memory=self.memory, files=files)

    def fetch(self, progress: Progress) -> Weights:
        """Download the tower's files, and return the weights to build it with."""
        manifest, _ = self._loader.check_part(self._tower.stored_tensors, self._ops)
        return self._loader.fetch_part(manifest, self._ops, progress)

    def load(self, progress: Progress) -> VisionTower:
        """Fetch the tower's files, and return it with its weights."""
        weights = self.fetch(progress)
        with _explaining_the_library():
            self._tower.load(weights)
        return self._tower


def _new_tower(loader: Loader, spec: pb.TowerSpec) -> VisionTower:
    model_type = loader.raw_config["model_type"]
    if model_type not in _ADAPTERS:
        raise StagewiseError(f"This release has no vision tower for {model_type}. Upgrade Stagewise there.")
    if loader.generic:
        raise StagewiseError("Its text model takes the generic path, which has no place for images.")
    module, name = _ADAPTERS[model_type]
    adapter: type[VisionTower] = getattr(importlib.import_module(f"stagewise_stage.vision.{module}"), name)
    # transformers changes the dicts that it is given, so it gets a copy.
    return adapter(copy.deepcopy(loader.raw_config), json.loads(spec.processor_json))


@contextmanager
def _explaining_the_library() -> Iterator[None]:
    try:
        yield
    except (StagewiseError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise StagewiseError(
            f"transformers cannot build the vision tower ({describe(error)}). "
            "Check config.json and preprocessor_config.json, or upgrade transformers."
        ) from error
