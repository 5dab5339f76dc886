"""Finds a model's files, in a folder or on the Hub, the same way for routers and stages."""

import contextlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb


def pin(model: str) -> pb.ModelSource:
    """Resolve what the user typed to a folder's full path, or to one commit of a repository."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return pb.ModelSource(name=str(folder.absolute()))
    if folder.exists():
        raise StagewiseError(f"{model} is a file. Give the folder that holds config.json and the safetensors files.")
    config = _download(model, "config.json", None)
    if config is None:
        raise StagewiseError(
            f"{model} is neither a folder nor a Hugging Face model with a config.json. "
            "Check the spelling, or set HF_TOKEN if it is private."
        )
    return pb.ModelSource(name=model, revision=config.parent.name)


def find(source: pb.ModelSource, name: str) -> Path | None:
    """The local path of one file, downloaded if need be, or None if the model has no such file."""
    if source.revision:
        return _download(source.name, name, source.revision)
    folder = Path(source.name)
    if not folder.is_dir():
        raise StagewiseError(f"The folder {folder} is not on this host. Put the model at the same path on every host.")
    return folder / name if (folder / name).is_file() else None


def is_local(source: pb.ModelSource, name: str) -> bool:
    if not source.revision:
        return find(source, name) is not None
    return isinstance(huggingface_hub.try_to_load_from_cache(source.name, name, revision=source.revision), str)


def text_folder(source: pb.ModelSource) -> pb.ModelSource:
    """A folder with the model's configs and tokenizer. If the Hub cannot be reached, the cache has to do."""
    config = find(source, "config.json")
    if config is None or not source.revision:
        return source
    with contextlib.suppress(OSError):
        patterns = ["*.json", "*.jinja", "*.model", "merges.txt"]
        huggingface_hub.snapshot_download(
            source.name, revision=source.revision, allow_patterns=patterns, ignore_patterns="*/*"
        )
    return pb.ModelSource(name=str(config.parent))


def read_json(source: pb.ModelSource, name: str) -> dict[str, Any] | None:
    path = find(source, name)
    if path is None:
        return None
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
        raise StagewiseError(f"{source.name} has no config.json. Give a folder in the transformers format.")
    return config


def _download(repository: str, name: str, revision: str | None) -> Path | None:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except hub_errors.GatedRepoError as error:
        raise StagewiseError(f"{repository} is gated. Accept its terms, and set HF_TOKEN on every host.") from error
    except (hub_errors.RemoteEntryNotFoundError, hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        return None
    except OSError as error:
        cause = error.__cause__ or error
        if isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None  # A mirror may answer without the Hub's own error code.
        if revision and isinstance(cause, hub_errors.OfflineModeIsEnabled):
            return None  # Offline, the cache is all there is of the model.
        raise StagewiseError(
            f"{repository} is not a folder, and its {name} could not be fetched from Hugging Face "
            f"({str(cause).strip().splitlines()[0]}). Check the name, the network and HF_TOKEN, "
            "or set HF_HUB_OFFLINE=1 to use only what is cached."
        ) from error
