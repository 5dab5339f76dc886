"""Reads tensors from a model's safetensors files."""

import hashlib
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import torch
from safetensors import SafetensorError, safe_open

from stagewise_proto import files
from stagewise_proto.errors import StagewiseError, listing
from stagewise_proto.v1 import stage_pb2 as pb

Shape = tuple[int, ...]

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_DTYPES: Final = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_BLOCK_ELEMENTS = 1 << 20
_SAMPLES_PER_FILE = 256


@dataclass(frozen=True)
class _Header:
    path: Path
    shape: Shape
    dtype: str


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StagewiseError(f"{path} is not a whole safetensors file ({error}). Download it again.") from error


def _index(source: pb.ModelSource) -> dict[str, str] | None:
    index = files.read_json(source, _INDEX)
    if index is None:
        return None
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and Path(s).name == s for s in shards.values()):
        raise StagewiseError(f"{_INDEX} in {source.name} must map tensors to files beside it. Download it again.")
    return shards


def digests(source: pb.ModelSource) -> dict[str, str]:
    """Tell checkpoints apart. Two fine-tunes have equal headers, so folders are sampled; a commit names itself."""
    found = {"config.json": hashlib.sha256(json.dumps(files.read_config(source), sort_keys=True).encode()).hexdigest()}
    if source.revision:
        return found | {"revision": source.revision}
    for path in sorted(Path(source.name).glob("[!.]*.safetensors")):
        with suppress(StagewiseError):  # A stage that needs a broken file says so when it loads.
            found[path.name] = _sample(path)
    return found


def _sample(path: Path) -> str:
    digest = hashlib.sha256()
    with _opened(path) as file:
        names = sorted(file.keys())
        for name in names[:: len(names) // _SAMPLES_PER_FILE + 1]:
            tensor = file.get_slice(name)
            shape = tensor.get_shape()
            middle = tensor[tuple(size // 2 for size in shape[:-1])] if len(shape) > 1 else file.get_tensor(name)
            digest.update(name.encode() + middle.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


class Checkpoint:
    """With an index, only the files that hold the required tensors are ever fetched or opened."""

    def __init__(self, source: pb.ModelSource) -> None:
        self._source = source
        self._headers: dict[str, _Header] = {}
        # Asking the Hub about a file that the model never had would stall a host with no network.
        self._index = {} if files.is_local(source, _SINGLE) else _index(source) or {}
        if not self._index:
            self._read_headers(_unindexed_files(source))

    def has(self, name: str) -> bool:
        return name in self._index or name in self._headers

    def _read_headers(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if name in self._headers:
                        other = self._headers[name].path.name
                        raise StagewiseError(f"{name} is in both {other} and {path.name}. Remove the stale file.")
                    tensor = file.get_slice(name)
                    self._headers[name] = _Header(path, tuple(tensor.get_shape()), tensor.get_dtype())

    def require(self, needed: Mapping[str, Shape], is_known: Callable[[str], bool]) -> None:
        """Check `needed` from headers alone. A known tensor is one that some stage uses or that may be skipped."""
        if self._index:
            self._read_headers(_indexed_files(self._source, self._index, needed))
        present = {name: header for name, header in self._headers.items() if name in needed}
        faults = {
            "missing": needed.keys() - present.keys(),
            "unexpected": {name for name in (*self._headers, *self._index) if not is_known(name)},
            "wrong shape": [
                f"{name} {list(header.shape)} (expected {list(needed[name])})"
                for name, header in present.items()
                if header.shape != needed[name]
            ],
            "unsupported type": [f"{name} {h.dtype}" for name, h in present.items() if h.dtype not in _DTYPES],
        }
        if report := "; ".join(f"{kind}: {listing(names, 1000)}" for kind, names in faults.items() if names):
            raise StagewiseError(
                f"The tensors of {self._source.name} do not match its config.json. "
                f"Use a complete, unquantized checkpoint. Tensors {report}."
            )

    def dtype(self, name: str) -> torch.dtype:
        return _DTYPES[self._headers[name].dtype]

    def blocks(self, name: str) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield (first row, rows). Each block maps the file anew, so that what was read does not stay resident."""
        header = self._headers[name]
        step = max(1, _BLOCK_ELEMENTS // math.prod(header.shape[1:]))
        for row in range(0, header.shape[0], step):
            with _opened(header.path) as file:
                yield row, file.get_slice(name)[row : min(row + step, header.shape[0])]


def _indexed_files(source: pb.ModelSource, index: Mapping[str, str], needed: Collection[str]) -> list[Path]:
    paths = {shard: files.find(source, shard) for shard in sorted({index[name] for name in needed if name in index})}
    if absent := [shard for shard, path in paths.items() if path is None]:
        raise StagewiseError(
            f"{source.name} lacks {listing(absent)}, which {_INDEX} names for this stage's layers. "
            "Download the missing files, or delete the index if it is stale."
        )
    return [path for path in paths.values() if path]


def _unindexed_files(source: pb.ModelSource) -> list[Path]:
    if single := files.find(source, _SINGLE):
        return [single]
    if not source.revision and (shards := sorted(Path(source.name).glob("[!.]*.safetensors"))):
        return shards
    raise StagewiseError(f"{source.name} has no safetensors weights. GGUF and pickle files must be converted first.")
