"""A model's safetensors files: their headers, wherever they are, and their download."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from huggingface_hub import constants
from huggingface_hub.errors import SafetensorsParsingError
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from stagewise_proto import files
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.device import boot_id
from stagewise_stage.progress import Progress

_log = logging.getLogger(__name__)
_SAMPLES_PER_FILE = 256
_DOWNLOAD_ATTEMPTS = 3


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.


@dataclass(frozen=True)
class Shard:
    headers: Mapping[str, Header]
    download_bytes: int = 0


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        files.refuse_lfs_pointer(path)
        raise StagewiseError(
            f"{path} is not a whole safetensors file ({error}). Delete it and download it again."
        ) from error


def inspect(source: pb.ModelSource, name: str) -> Shard | None:
    """None if the model has no such file. Of a file that is not here yet, only the header is fetched."""
    if path := files.local(source, name):
        with opened(path) as file:
            slices = ((tensor, file.get_slice(tensor)) for tensor in file.keys())  # noqa: SIM118 (not a dict)
            return Shard({tensor: Header(tuple(each.get_shape()), each.get_dtype()) for tensor, each in slices})
    return _inspect_remote(source, name) if source.revision else None


def _inspect_remote(source: pb.ModelSource, name: str) -> Shard | None:
    broken = StagewiseError(f"{name} in {source.name} is not a whole safetensors file. Use another copy of the model.")
    with files.from_hub(source.name, name):
        url = huggingface_hub.hf_hub_url(source.name, name, revision=source.revision)
        size = huggingface_hub.get_hf_file_metadata(url).size
        try:
            tensors = huggingface_hub.parse_safetensors_file_metadata(
                source.name, name, revision=source.revision
            ).tensors
        except SafetensorsParsingError as error:
            raise broken from error
        least = max((each.data_offsets[1] for each in tensors.values()), default=0)
        if size is not None and size < least:
            raise broken
        return Shard({tensor: Header(tuple(each.shape), each.dtype) for tensor, each in tensors.items()}, size or least)
    return None


def download(source: pb.ModelSource, sizes: Mapping[str, int], progress: Progress) -> None:
    progress.begin("downloading", sum(sizes.values()))
    for name, size in sizes.items():
        progress.stop_if_unwanted()  # Only between files, since a part of one would be lost.
        before = progress.done
        _download_one(source, name, _reporting_bar(progress, before))
        progress.done = before + size


def _download_one(source: pb.ModelSource, name: str, bar: type[tqdm]) -> None:
    """huggingface_hub resumes a broken connection by itself. This outlasts a server that fails for a moment."""
    for attempt in range(1, _DOWNLOAD_ATTEMPTS + 1):
        try:
            files.download(source.name, name, source.revision, tqdm_class=bar)
            return
        except StagewiseError as error:
            if attempt == _DOWNLOAD_ATTEMPTS:
                raise
            _log.warning("Trying again: %s", error)
            time.sleep(attempt)


def _reporting_bar(progress: Progress, before: int) -> type[tqdm]:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress.done = max(progress.done, before + int(self.n))  # Xet has two bars for one file.

    return Bar


def cache_disk() -> pb.Disk:
    cache = Path(constants.HF_HUB_CACHE).absolute()
    existing = next(path for path in (cache, *cache.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    return pb.Disk(id=f"{boot_id()}/{existing.stat().st_dev}", path=str(cache), free_bytes=free)


def digests(source: pb.ModelSource) -> dict[str, str]:
    """Tell checkpoints apart. Two fine-tunes have equal headers, so folders are sampled; a commit names itself."""
    found = {"config.json": hashlib.sha256(json.dumps(files.read_config(source), sort_keys=True).encode()).hexdigest()}
    if source.revision:
        return found | {"revision": source.revision}
    for path in sorted(Path(source.name).glob("[!.]*.safetensors")):
        with suppress(StagewiseError):  # A stage that needs a broken file says so when it checks its layers.
            found[path.name] = _sample(path)
    return found


def _sample(path: Path) -> str:
    digest = hashlib.sha256()
    with opened(path) as file:
        names = sorted(file.keys())
        for name in names[:: len(names) // _SAMPLES_PER_FILE + 1]:
            tensor = file.get_slice(name)
            shape = tensor.get_shape()
            middle = tensor[tuple(size // 2 for size in shape[:-1])] if len(shape) > 1 else file.get_tensor(name)
            digest.update(name.encode() + middle.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
