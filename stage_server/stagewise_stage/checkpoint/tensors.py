"""Where tensors come from: a checkpoint, or a random generator."""

import zlib
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stagewise_proto import files
from stagewise_proto.errors import StagewiseError, listing
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.checkpoint import shards
from stagewise_stage.checkpoint.shards import FLOATS, Header, Shard
from stagewise_stage.progress import Progress

Index = tuple[int | slice, ...]

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_HEADER_THREADS = 8


class Need(NamedTuple):
    shape: tuple[int, ...] | None  # None is any.
    dtypes: Collection[str] = tuple(FLOATS)

    def shape_fits(self, header: Header) -> bool:
        # A lone number may have any number of dimensions.
        return self.shape in (None, header.shape) or {*(self.shape or ()), *header.shape} <= {1}


class TensorSource(Protocol):
    def has(self, name: str) -> bool: ...

    def header(self, name: str) -> Header | None:
        """None until its shard has been inspected."""

    def read(self, name: str, index: Index = ()) -> Tensor: ...


class RandomTensors:
    """For measuring speed without a checkpoint. Seeded by name, so that every split is the same model."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.needs: Mapping[str, Need] = {}
        self._dtype, self._device = dtype, device

    def has(self, name: str) -> bool:
        return False

    def header(self, name: str) -> Header | None:
        return None

    def read(self, name: str, index: Index = ()) -> Tensor:
        shape = self.needs[name].shape or ()
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{name}{index}".encode()))
        mean, spread = (0.0, max(shape[1:]) ** -0.5) if len(shape) > 1 else (float("norm" in name), 0.02)
        block = torch.empty(torch.zeros(()).expand(shape)[index].shape, dtype=self._dtype, device=self._device)
        return block.normal_(mean, spread, generator=generator)

    def are_here(self, names: Collection[str]) -> bool:
        return True


class Checkpoint:
    """With an index, only the shards that hold the required tensors are ever asked for."""

    def __init__(self, source: pb.ModelSource) -> None:
        self._source = source
        self._shards: dict[str, Shard] = {}
        # Asking the Hub about a file that the model never had would stall a host with no network.
        self._index = {} if files.local(source, _SINGLE) else _read_index(source)
        if not self._index:
            self._index = self._index_from_headers()

    def has(self, name: str) -> bool:
        return name in self._index

    def header(self, name: str) -> Header | None:
        shard = self._shards.get(self._index.get(name, ""))
        return shard.headers.get(name) if shard else None

    def inspect(self, names: Collection[str]) -> None:
        """Read the headers of the shards that hold these tensors."""
        wanted = sorted({self._index[name] for name in names if name in self._index} - self._shards.keys())
        if absent := self._inspect(wanted):
            remedy = "Download the missing files, or delete the index if it is stale."
            if self._source.revision:
                remedy = "If HF_HUB_OFFLINE is set, unset it. Otherwise use another copy of the model."
            raise StagewiseError(
                f"{self._source.name} lacks {listing(absent)}, which {_INDEX} names for this stage's layers. {remedy}"
            )

    def require(self, needs: Mapping[str, Need], is_known: Callable[[str], bool]) -> None:
        """Check `needs` from headers alone. A known tensor is one that some stage uses or that may be skipped."""
        self.inspect(needs)
        present = {name: header for name in needs if (header := self.header(name))}
        listed = (name for names in (self._index, *(each.headers for each in self._shards.values())) for name in names)
        faults = {
            "missing": needs.keys() - present.keys(),
            "unexpected": {name for name in listed if not is_known(name)},
            "wrong shape": [
                f"{name} {list(header.shape)} (expected {list(needs[name].shape or ())})"
                for name, header in present.items()
                if not needs[name].shape_fits(header)
            ],
            "unsupported type": [
                f"{name} {h.dtype}" for name, h in present.items() if h.dtype not in needs[name].dtypes
            ],
        }
        if report := "; ".join(f"{kind}: {listing(names, 40)}" for kind, names in faults.items() if names):
            raise StagewiseError(
                f"The tensors of {self._source.name} do not match its config.json. Download it again, or check that "
                f"its quantization_config belongs to these files. Tensors {report}."
            )

    def are_here(self, names: Collection[str]) -> bool:
        return all(files.local(self._source, shard) for shard in {self._index.get(name) for name in names} if shard)

    def downloads(self, names: Collection[str]) -> dict[str, int]:
        """The size of each shard that holds any of these tensors and is not here yet."""
        sizes = {shard: self._shards[shard].download_bytes for shard in sorted({self._index[name] for name in names})}
        return {shard: size for shard, size in sizes.items() if size}

    def fetch(self, names: Collection[str], progress: Progress) -> None:
        if sizes := self.downloads(names):
            shards.download(self._source, sizes, progress)
            self._inspect(list(sizes))

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self._shards[self._index[name]].map(name)[index]

    def _inspect(self, names: list[str]) -> list[str]:
        """Return the files that do not exist."""
        with ThreadPoolExecutor(_HEADER_THREADS) as pool:
            found = dict(zip(names, pool.map(lambda name: shards.inspect(self._source, name), names), strict=True))
        self._shards |= {name: shard for name, shard in found.items() if shard}
        return [name for name, shard in found.items() if not shard]

    def _index_from_headers(self) -> dict[str, str]:
        if self._inspect([_SINGLE]):
            names = files.names(self._source)
            files.refuse_foreign(self._source.name, names)
            self._inspect([name for name in names if name.endswith(".safetensors") and "/" not in name])
        index: dict[str, str] = {}
        for shard, content in self._shards.items():
            for name in content.headers:
                if index.setdefault(name, shard) != shard:
                    raise StagewiseError(f"{name} is in both {index[name]} and {shard}. Remove the stale file.")
        if not index:
            raise StagewiseError(f"{self._source.name} has no safetensors weights. Download the whole model.")
        return index


def _read_index(source: pb.ModelSource) -> dict[str, str]:
    index = files.read_json(source, _INDEX)
    shards = {} if index is None else index.get("weight_map")
    if not isinstance(shards, dict) or not all(Path(shard).name == shard for shard in set(map(str, shards.values()))):
        raise StagewiseError(f"{_INDEX} in {source.name} must map tensors to files beside it. Download it again.")
    return {name: str(shard) for name, shard in shards.items()}
