"""What the operator asked for."""

from dataclasses import dataclass, field
from pathlib import Path

from stagewise_proto.channels import DEFAULT_TIMEOUT
from stagewise_proto.credentials import Credentials, check_key_pair, check_secret
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb


@dataclass(frozen=True)
class RouterSettings:
    model: str
    host: str = "127.0.0.1"
    port: int = 8000
    split: tuple[range, ...] | None = None
    dtype: str = "auto"
    quantization: str | None = None
    fp8_cache: bool = False
    expert_layout: str | None = None
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    attention_backend: str | None = None
    enforce_eager: bool = False
    random_weights: bool = False
    served_model_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    credentials: Credentials = field(default_factory=Credentials)
    max_queued_requests: int = 1024
    stage_timeout: float = DEFAULT_TIMEOUT
    resplit_after: float = 30.0
    recovery_timeout: float = 300.0
    drain_timeout: float = 30.0

    def __post_init__(self) -> None:
        check_secret(self.api_key, "--api-key")
        check_key_pair(self.ssl_certfile, self.ssl_keyfile, "--ssl-certfile and --ssl-keyfile")
        if self.max_model_len and self.kv_cache_tokens and self.kv_cache_tokens < self.max_model_len:
            raise StagewiseError(
                f"--kv-cache-tokens {self.kv_cache_tokens} cannot hold one request of --max-model-len "
                f"{self.max_model_len}. Raise the first or lower the second."
            )

    def spec(self, source: pb.ModelSource) -> pb.ModelSpec:
        return pb.ModelSpec(
            source=source,
            dtype=self.dtype,
            quantization=self.quantization,
            fp8_cache=self.fp8_cache,
            expert_layout=self.expert_layout,
            random_weights=self.random_weights,
        )

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model
