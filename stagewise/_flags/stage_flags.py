"""The flags that `stage` and `node` both take."""

from dataclasses import dataclass
from typing import Annotated

from stagewise._flags.declaration import Topic, bundle, option, parse_flag
from stagewise._flags.shared_flags import (
    DEFAULT_LISTEN,
    BackendFlag,
    Device,
    DownloadDir,
    ExpertParallel,
    KernelCheck,
    KernelCheckFlag,
    Listen,
    LogFormat,
    LogFormatFlag,
    TensorParallelSize,
    Threads,
    use_download_dir,
)
from stagewise_proto.channels import DEFAULT_DRAIN_TIMEOUT, MAX_PORT, Address
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError
from stagewise_router.placement.layer_split import parse_range


@dataclass(frozen=True)
class StageFlags:
    """The parsed flags of `stage` or `node`. For a node, each port is that of its first stage."""

    listen: Address
    device: str
    threads: int | None
    ranks: int
    expert_parallel: bool
    layers: range | None
    advertise: Address | None
    attention_backend: str | None  # None leaves the choice to the router.
    kernel_check: str | None  # None leaves the choice to the router.
    insecure: bool
    metrics_port: int | None
    drain_timeout: float

    def check_guarded(self, credentials: Credentials) -> None:
        """Refuse to listen beyond loopback with nothing to keep strangers out, unless --insecure allows it."""
        if not (self.listen.is_loopback or self.insecure or credentials.token or credentials.mutual):
            raise StagewiseError(
                f"Anyone who can reach {self.listen} could use this stage. "
                "Set STAGEWISE_TOKEN to one secret on every host, or add --insecure if you trust the whole network."
            )


def _build_stage_flags(
    device: Device = "auto",
    threads: Threads = None,
    tensor_parallel_size: TensorParallelSize = None,
    enable_expert_parallel: ExpertParallel = False,
    layers: Annotated[
        str | None,
        option("layers", Topic.STAGES, "Make the stage accept only the layers A to B-1, written as A:B."),
    ] = None,
    listen: Listen = DEFAULT_LISTEN,
    advertise: Annotated[
        str | None,
        option(
            "advertise",
            Topic.NETWORK,
            "The HOST:PORT at which the previous stage reaches this one. By default, the previous stage dials the "
            "address that the router's --stage gives for this one.",
        ),
    ] = None,
    download_dir: DownloadDir = None,
    attention_backend: BackendFlag = None,
    kernel_check: KernelCheckFlag = KernelCheck.auto,
    metrics_port: Annotated[
        int | None,
        option(
            "metrics-port",
            Topic.LOGS,
            "Serve Prometheus metrics on this port, at the host of --listen.",
            min=0,
            max=MAX_PORT,
        ),
    ] = None,
    drain_timeout: Annotated[
        float,
        option(
            "drain-timeout",
            Topic.RECOVERY,
            "The number of seconds for which a stage goes on serving after SIGTERM, while its router moves its layers.",
            min=0,
            max=1e6,
        ),
    ] = DEFAULT_DRAIN_TIMEOUT,
    log_format: LogFormatFlag = LogFormat.text,  # Its callback applies it.
    insecure: Annotated[
        bool, option("insecure", Topic.SECURITY, "Allow listening beyond loopback with no token and no mutual TLS.")
    ] = False,
) -> StageFlags:
    use_download_dir(download_dir)
    return StageFlags(
        listen=parse_flag("--listen", Address.parse, listen),
        device=device.lower(),
        threads=threads,
        ranks=tensor_parallel_size or 1,
        expert_parallel=enable_expert_parallel,
        layers=parse_flag("--layers", parse_range, layers) if layers else None,
        advertise=parse_flag("--advertise", Address.parse, advertise) if advertise else None,
        attention_backend=attention_backend,
        kernel_check=None if kernel_check is KernelCheck.auto else kernel_check.value,
        insecure=insecure,
        metrics_port=metrics_port,
        drain_timeout=drain_timeout,
    )


with_stage_flags = bundle("flags", _build_stage_flags)
