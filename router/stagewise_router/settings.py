"""What the operator asked for."""

from dataclasses import dataclass, field

from stagewise_proto.errors import StagewiseError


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

    def __post_init__(self) -> None:
        if self.max_model_len and self.kv_cache_tokens and self.kv_cache_tokens < self.max_model_len:
            raise StagewiseError(
                f"--kv-cache-tokens {self.kv_cache_tokens} cannot hold one request of --max-model-len "
                f"{self.max_model_len}. Raise the first or lower the second."
            )

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model
