"""Keeps the embeddings of one epoch's images, in the host's memory. The router decides which ones stay."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.step.packed_arrays import require


class EmbeddingStore:
    """Holds embeddings by the id of their image. The tower's thread changes it, and the receiving thread reads it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # In embeddings.
        self._images: dict[int, Tensor] = {}
        self._newest_id = 0

    def make_room(self, image_id: int, tokens: int, kept_ids: Collection[int]) -> None:
        """Drop all images but these, and check that a new one fits beside them."""
        if image_id <= self._newest_id:  # An abandoned call may arrive after the next, and its list is out of date.
            raise StagewiseError(f"Image {image_id} comes after image {self._newest_id}.")
        self._newest_id = image_id
        self._images = {each: self._images[each] for each in self._images.keys() & set(kept_ids)}
        if sum(map(len, self._images.values())) + tokens > self._capacity:
            raise StagewiseError(f"The stage keeps only {self._capacity} embeddings of images.")

    def add(self, image_id: int, embeddings: Tensor) -> None:
        self._images[image_id] = embeddings

    def copy_into(self, buffer: Tensor, runs: Sequence[pb.ImageRows]) -> None:
        """Fill a buffer of bytes with the embeddings that a step's rows take."""
        parts = []
        for run in runs:
            embeddings = self._images.get(run.image_id, buffer[:0])
            parts.append(embeddings[run.first_embedding : run.first_embedding + run.count])
            require(len(parts[-1]) == run.count, f"the stage lacks some embeddings of image {run.image_id}")
        torch.cat([part.view(torch.uint8).flatten() for part in parts], out=buffer)
