"""Finds a model's files, in a folder or on the Hub, the same way for routers and stages."""

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from stagewise_proto.errors import StagewiseError, listing
from stagewise_proto.v1 import stage_pb2 as pb

_LFS_POINTER = b"version https://git-lfs"
_TEXT = ".json", ".jinja", ".model", "merges.txt"
_FOREIGN = {
    ".gguf": "GGUF files are not read. Use the safetensors version of the model, with --quantization int4 if need be.",
    **dict.fromkeys(
        (".bin", ".pt", ".pth"),
        "Pickle files can run code, so they are never opened. Convert them with transformers' save_pretrained.",
    ),
}


class HubError(StagewiseError):
    """It may pass."""


def pin(model: str) -> pb.ModelSource:
    """Resolve what the user typed to a folder's full path, or to one commit of a repository."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return pb.ModelSource(name=str(folder.absolute()))
    if folder.exists():
        refuse_foreign(model, [folder.name])
        raise StagewiseError(f"{model} is a file. Give the folder that holds config.json and the safetensors files.")
    config = download(model, "config.json", None)
    if config is None:
        refuse_foreign(model, _hub_names(model, None))
        raise StagewiseError(
            f"{model} is neither a folder nor a Hugging Face model with a config.json. "
            "Check the spelling, or set HF_TOKEN if it is private."
        )
    return pb.ModelSource(name=model, revision=config.parent.name)


def find(source: pb.ModelSource, name: str) -> Path | None:
    """The local path of one file, downloaded if need be, or None if the model has no such file."""
    if source.revision:
        return download(source.name, name, source.revision)
    folder = Path(source.name)
    if not folder.is_dir():
        raise StagewiseError(f"The folder {folder} is not on this host. Put the model at the same path on every host.")
    return folder / name if (folder / name).is_file() else None


def local(source: pb.ModelSource, name: str) -> Path | None:
    """Like `find`, but it never downloads."""
    if not source.revision:
        return find(source, name)
    cached = huggingface_hub.try_to_load_from_cache(source.name, name, revision=source.revision)
    return Path(cached) if isinstance(cached, str) else None


def names(source: pb.ModelSource) -> list[str]:
    """The model's files. If the Hub cannot be reached, those in the cache."""
    config = local(source, "config.json")
    folder = config.parent if config else Path(source.name)
    found = _hub_names(source.name, source.revision) if source.revision else []
    return sorted(found or (path.name for path in folder.glob("[!.]*") if path.is_file()))


def refuse_foreign(model: str, files: Collection[str]) -> None:
    """If the weights are only in formats that are not read."""
    for suffix, remedy in () if any(name.endswith(".safetensors") for name in files) else _FOREIGN.items():
        if found := [name for name in files if name.endswith(suffix)]:
            raise StagewiseError(f"{model} has no safetensors weights, only {listing(found, 4)}. {remedy}")


def refuse_lfs_pointer(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise StagewiseError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder.")


def text_folder(source: pb.ModelSource) -> pb.ModelSource:
    """A folder with the model's configs and tokenizer. If the Hub cannot be reached, the cache has to do."""
    config = find(source, "config.json")
    if config is None or not source.revision:
        for name in names(source):
            if name.endswith(_TEXT):
                refuse_lfs_pointer(Path(source.name) / name)
        return source
    for name in _hub_names(source.name, source.revision):
        if "/" not in name and name.endswith(_TEXT) and not name.endswith(".index.json"):
            find(source, name)
    return pb.ModelSource(name=str(config.parent))


def read_json(source: pb.ModelSource, name: str) -> dict[str, Any] | None:
    path = find(source, name)
    if path is None:
        return None
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StagewiseError(f"Cannot read {path}: {error}. Repair the file or download it again.") from error
    if not isinstance(content, dict):
        raise StagewiseError(f"{path} must hold a JSON object. Repair the file or download it again.")
    return content


def read_config(source: pb.ModelSource) -> dict[str, Any]:
    config = read_json(source, "config.json")
    if config is None:
        refuse_foreign(source.name, names(source))
        raise StagewiseError(f"{source.name} has no config.json. Give a folder in the transformers format.")
    return config


def download(repository: str, name: str, revision: str | None, **options: Any) -> Path | None:
    with from_hub(repository, name, pinned=bool(revision)):
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision, **options))
    return None


@contextlib.contextmanager
def from_hub(repository: str, name: str, pinned: bool = True) -> Iterator[None]:
    """Explains the Hub's errors. If there is no such file, the block just ends."""
    try:
        yield
    except StagewiseError:
        raise
    except (hub_errors.RemoteEntryNotFoundError, hub_errors.HFValidationError):
        pass
    except Exception as error:  # Its HTTP and Xet clients share no base class.
        cause = (error.__cause__ or error) if isinstance(error, hub_errors.LocalEntryNotFoundError) else error
        if isinstance(cause, hub_errors.GatedRepoError):
            raise StagewiseError(
                f"{repository} is gated, so its {name} cannot be fetched. "
                "Accept its terms on Hugging Face, and set HF_TOKEN on every host."
            ) from error
        if isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.status_code == 404:
            return  # A mirror may answer without the Hub's own error code.
        if isinstance(cause, hub_errors.OfflineModeIsEnabled if pinned else hub_errors.RepositoryNotFoundError):
            return  # Offline, the cache is all there is of a pinned model.
        what = f"{name} of {repository}" if pinned else f"{repository} is not a folder, and its {name}"
        raise HubError(
            f"{what} could not be fetched from Hugging Face "
            f"({(str(cause).strip() or repr(cause)).splitlines()[0]}). Check the name, the network, the disk and "
            "HF_TOKEN, or set HF_HUB_OFFLINE=1 to use only what is cached."
        ) from error


def _hub_names(repository: str, revision: str | None) -> list[str]:
    with contextlib.suppress(StagewiseError), from_hub(repository, "list of files"):
        siblings = huggingface_hub.model_info(repository, revision=revision, timeout=10).siblings
        return [each.rfilename for each in siblings or ()]
    return []
