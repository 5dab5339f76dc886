"""The router's settings, which the command line builds from its flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from stagewise_proto.channels import DEFAULT_DRAIN_TIMEOUT, DEFAULT_TIMEOUT
from stagewise_proto.credentials import Credentials, check_key_pair, check_secret
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb

# The least and greatest value of each sampling option that has a default.
DEFAULT_RANGES: Final = {
    "temperature": (0.0, 100.0),
    "top_p": (0.0, 1.0),
    "top_k": (-1, 2**31),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (0.01, 100.0),
    "max_new_tokens": (1, 2**31),
}


def sampling_defaults(config: Mapping[str, Any], origin: str) -> dict[str, float]:
    """Pick the sampling defaults out of a generation config, and check them. Errors name the config as `origin`."""
    found = {name: config[name] for name in DEFAULT_RANGES if config.get(name) is not None}
    for name, value in found.items():
        low, high = DEFAULT_RANGES[name]
        if type(value) not in (int, type(low)) or not low <= value <= high:
            raise StagewiseError(f"{name} in {origin} is {value!r}. Make it a number from {low} to {high}.")
    return found


# The values of --speculative-model that name no model. They are vLLM's names for those methods.
LOOK_UP_ONLY: Final = "ngram"
PREDICTION_LAYER: Final = "mtp"

# The most images in a prompt, by default. An agent that keeps its screenshots in the conversation sends dozens.
DEFAULT_IMAGE_LIMIT = 100

# Connections that may wait to be accepted: enough for a burst of clients that arrive together.
LISTEN_BACKLOG = 2048


@dataclass(frozen=True)
class RouterSettings:
    """What the operator asked for. Most fields have the name of their flag, which docs/usage.md explains."""

    model: str
    revision: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    split: tuple[range, ...] | None = None
    min_stages: int = 1
    dtype: str = "auto"
    quantization: str | None = None
    fp8_cache: bool = False
    expert_layout: str | None = None
    expert_parallel: bool = False
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    speculative_tokens: int = 12
    # A model, LOOK_UP_ONLY or PREDICTION_LAYER. By default it is the last of these, if that fits.
    speculative_model: str | None = None
    speculative_quantization: str | None = "int4"
    int8_activations: bool = False
    gpu_memory_utilization: float = 0.9
    attention_backend: str | None = None
    kernel_check: str = "auto"
    enforce_eager: bool = False
    random_weights: bool = False
    served_model_names: tuple[str, ...] = ()
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # A client needs any one of them.
    api_keys_file: Path | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    credentials: Credentials = field(default_factory=Credentials)
    allowed_origins: tuple[str, ...] = ()
    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    strict_requests: bool = False
    image_limit: int | None = None  # The most images in a prompt, if --limit-mm-per-prompt gives it.
    allowed_media_domains: tuple[str, ...] = ()
    processor_overrides: Mapping[str, Any] = field(default_factory=dict)  # From --mm-processor-kwargs.
    model_defaults: bool = True  # Whether sampling defaults come from the model's generation_config.json.
    sampling_overrides: Mapping[str, float] = field(default_factory=dict)
    seed: int | None = None  # It seeds the series from which requests with no seed of their own get one.
    prefix_caching: bool = True
    max_queued_requests: int = 1024
    stage_timeout: float = DEFAULT_TIMEOUT
    resplit_after: float = 30.0
    regrow_after: float = 10.0
    recovery_timeout: float = 300.0
    drain_timeout: float = DEFAULT_DRAIN_TIMEOUT
    otlp_traces_endpoint: str | None = None

    def __post_init__(self) -> None:
        for key in self.api_keys:
            check_secret(key, "--api-key")
        check_key_pair(self.ssl_certfile, self.ssl_keyfile, "--ssl-certfile and --ssl-keyfile")
        if self.max_model_len and self.kv_cache_tokens and self.kv_cache_tokens < self.max_model_len:
            raise StagewiseError(
                f"--kv-cache-tokens {self.kv_cache_tokens} cannot hold one request of --max-model-len "
                f"{self.max_model_len}. Raise the first or lower the second."
            )

    def check_stage_count(self, stages: int | None) -> None:
        """Raise an error if --split does not have one part for each stage."""
        if self.split and stages and len(self.split) != stages:
            raise StagewiseError(f"--split has {len(self.split)} parts for {stages} stages. Give one for each stage.")

    def spec(self, source: pb.ModelSource) -> pb.ModelSpec:
        """Describe for the stages which model to load, and in what form."""
        return pb.ModelSpec(
            source=source,
            dtype=self.dtype,
            quantization=self.quantization,
            fp8_cache=self.fp8_cache,
            expert_layout=self.expert_layout,
            random_weights=self.random_weights,
            expert_parallel=self.expert_parallel,
        )

    def drafter_spec(self, source: pb.ModelSource, role: "pb.ModelSpec.Role") -> pb.ModelSpec:
        """Describe for the last stage which drafter to load: a draft model, or the prediction layer of the target."""
        spec = pb.ModelSpec(source=source, dtype=self.dtype, random_weights=self.random_weights, role=role)
        spec.quantization = self.speculative_quantization or ""
        if role == pb.ModelSpec.ROLE_PREDICTION_LAYER:
            spec.fp8_cache = self.fp8_cache
            spec.expert_layout = self.expert_layout or ""
        return spec

    @property
    def draft_model(self) -> str | None:
        """The name or folder of the small model that is to draft, if there is one."""
        if not self.speculative_tokens or self.speculative_model in (LOOK_UP_ONLY, PREDICTION_LAYER):
            return None
        return self.speculative_model

    @property
    def images_per_prompt(self) -> int:
        """The most images that a prompt may have, if the model can see."""
        return DEFAULT_IMAGE_LIMIT if self.image_limit is None else self.image_limit

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names by which a request may ask for the model."""
        return self.served_model_names or (self.model,)

    @property
    def model_name(self) -> str:
        """The model's name in replies and metrics."""
        return self.model_names[0]
