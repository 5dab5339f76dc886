"""Single flags that more than one command takes."""

import logging
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stagewise import _logs
from stagewise._flags.declaration import Topic, option, parse_flag
from stagewise_proto.channels import DEFAULT_PORT, MAX_LOCAL_STAGES, MAX_PORT, Address, parse_addresses
from stagewise_proto.errors import StagewiseError

_log = logging.getLogger(__name__)

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_LISTEN = f"127.0.0.1:{DEFAULT_PORT}"

Backend = StrEnum("Backend", "flash_attn flashinfer triton cpu torch")
KernelCheck = StrEnum("KernelCheck", "auto on off")
LogFormat = StrEnum("LogFormat", "text json")


def _use_log_format(context: typer.Context, name: str) -> str:
    """Switch to the chosen log format, and then log the notices that `main` held back until it was known."""
    _logs.configure(as_json=name == LogFormat.json)
    for notice in context.obj or ():
        _log.warning("%s", notice)
    return name


def use_download_dir(given: Path | None) -> None:
    """Make the folder the Hugging Face cache of this process, and of the stages that it starts."""
    if given is None:
        return
    from huggingface_hub import constants

    folder = given.expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StagewiseError(f"Cannot make --download-dir {folder}: {error.strerror}. Choose another.") from error
    # huggingface_hub reads the variable only once, when it is imported.
    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE = str(folder)


Url = Annotated[str, option("url", Topic.SERVER, "The URL of the router's HTTP API.")]
ApiKey = Annotated[str | None, option("api-key", Topic.SERVER, "The API key to send, if the server requires one.")]
Host = Annotated[str, option("host", Topic.NETWORK, "The address on which the HTTP API listens.")]
Port = Annotated[int, option("port", Topic.NETWORK, "The port on which the HTTP API listens.", min=0, max=MAX_PORT)]
Listen = Annotated[
    str,
    option(
        "listen",
        Topic.NETWORK,
        "The HOST:PORT on which the stage listens. With `node`, each further stage takes the next port.",
    ),
]
SslCertfile = Annotated[
    Path | None, option("ssl-certfile", Topic.SECURITY, "The PEM certificate with which the API is served over HTTPS.")
]
SslKeyfile = Annotated[
    Path | None, option("ssl-keyfile", Topic.SECURITY, "The unencrypted private key that belongs to --ssl-certfile.")
]
DrainTimeout = Annotated[
    float,
    option(
        "drain-timeout",
        Topic.RECOVERY,
        "The number of seconds that open requests get to finish after SIGTERM.",
        min=0,
        max=1e6,
    ),
]
Device = Annotated[
    str,
    option(
        "device",
        Topic.STAGES,
        "The device to compute on: cpu, cuda, cuda:N, or auto for a GPU if one is usable. For several stages or ranks, "
        "a list such as cuda:2,cuda:3 picks their GPUs.",
    ),
]
TensorParallelSize = Annotated[
    int | None,
    option(
        "tensor-parallel-size",
        Topic.STAGES,
        "The number of ranks in each stage. Each has a GPU of its own, and they share the work of every layer.",
        "-tp",
        min=1,
        max=MAX_LOCAL_STAGES,
    ),
]
ExpertParallel = Annotated[
    bool,
    option(
        "enable-expert-parallel",
        Topic.STAGES,
        "Give each rank of a stage whole experts, rather than a slice of every expert.",
        "-ep",
    ),
]
Threads = Annotated[
    int | None,
    option(
        "threads",
        Topic.STAGES,
        "The number of CPU threads that this command may use. If it starts several stages and the number is below "
        "that of the cores, the stages divide the threads among them. Otherwise each uses all, and they take turns.",
        min=1,
        max=1024,
    ),
]
AddressFile = Annotated[
    Path | None,
    option("address-file", Topic.LOGS, "The file in which `node` lists its stages, for `health stages` to read."),
]
DownloadDir = Annotated[
    Path | None,
    option(
        "download-dir",
        Topic.MODEL,
        "The folder in which this host keeps the models that it downloads. By default it is the Hugging Face cache.",
    ),
]
BackendFlag = Annotated[
    Backend | None,
    option(
        "attention-backend",
        Topic.KERNELS,
        "Use this attention backend for every layer. By default each layer gets the best one for it.",
        case_sensitive=False,
    ),
]
KernelCheckFlag = Annotated[
    KernelCheck,
    option(
        "kernel-check",
        Topic.KERNELS,
        "Test and time the GPU kernels at start-up. With auto, a stage does so if it runs on a GPU.",
        case_sensitive=False,
    ),
]
LogFormatFlag = Annotated[
    LogFormat,
    option(
        "log-format",
        Topic.LOGS,
        "Write each log line as plain text or as a JSON object.",
        callback=_use_log_format,
        is_eager=True,
        case_sensitive=False,
    ),
]


def address_list(flag: str, given: list[str] | None) -> list[Address]:
    """Return the addresses in the values of --stage or --spare."""
    return parse_flag(flag, parse_addresses, given or [])
