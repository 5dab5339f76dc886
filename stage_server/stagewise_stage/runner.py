"""A loaded range of layers, and the one path that every step takes through it."""

import hashlib
import secrets
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from stagewise_kernels import selection
from stagewise_proto.errors import StagewiseError
from stagewise_proto.limits import MIN_PAGE_SIZE
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage import checkpoint, loading, steps
from stagewise_stage.cache import BackendMap, PagedCache
from stagewise_stage.metadata import Metadata
from stagewise_stage.models.base import Activations, Batch

_CPU_WORKING_BYTES = 256 << 20
_CUDA_SLACK_BYTES = 768 << 20  # What the driver and cuBLAS take beside torch's allocator.


@dataclass(frozen=True)
class Output:
    tensors: dict[str, Tensor]  # On the host: activations, or on the last stage the fields of a Result.
    seconds: float


class Runner:
    """All methods but `check` and `receive_buffer` belong to the stage's compute thread."""

    def __init__(self, request: pb.LoadRequest, device: torch.device, threads: int) -> None:
        self._config = config = loading.read_config(request.model)
        self._source, self._limits, self._device = request.model, request.limits, device
        self._layers = layers = range(request.layers.start, request.layers.end)
        if not layers or layers.stop > config.num_hidden_layers:
            raise StagewiseError(f"Layers {layers.start}:{layers.stop} are not within 0:{config.num_hidden_layers}.")
        if not 0 < self._limits.sequences <= self._limits.tokens or self._limits.context < 2:
            raise StagewiseError("Step limits must allow a sequence, a token for each sequence, and two positions.")
        self.is_last = layers.stop == config.num_hidden_layers
        self.dtype = loading.resolve_dtype(request.dtype, config)

        kernels = selection.select(device, loading.DTYPES[self.dtype], threads)
        torch.set_num_threads(kernels.torch_threads)
        self._ops = kernels.ops
        self._shapes = {layer: config.attention(layer, self._ops.dtype) for layer in layers}
        self._backends = BackendMap(self._shapes, kernels.backends)
        self._model = loading.load(request.model, config, layers, self._ops)
        self._use_cache(max(MIN_PAGE_SIZE, self._backends.page_multiple), pages=1)
        self.fingerprint = b""  # Until the router has sized the cache.
        weight_bytes = loading.weight_bytes(config, layers, self._ops)
        self.loaded = pb.LoadReply(
            layers=request.layers,
            backends=self._backends.names,
            page_multiple=self._backends.page_multiple,
            weight_bytes=weight_bytes,
            working_bytes=self._measure_working_bytes(weight_bytes),
            kernels=self._ops.name,
        )

    @property
    def held_bytes(self) -> int:
        # Host memory counts as free until it is touched, so only the weights are sure to come back.
        return torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else self.loaded.weight_bytes

    def allocate(self, request: pb.AllocateRequest) -> None:
        if len(request.pages) != 1 or not 0 < request.pages[0] * request.page_size < 2**31:
            raise StagewiseError("Each cache group needs between 1 and 2^31 slots.")
        if request.page_size % self._backends.page_multiple:
            raise StagewiseError(f"This stage's page size must be a multiple of {self._backends.page_multiple}.")
        self.fingerprint = b""
        self._use_cache(request.page_size, request.pages[0])
        self._rehearse([1])
        self._rehearse([min(self._limits.tokens, self._limits.context, 8)])
        identity = sorted(checkpoint.digests(self._source).items()), self._layers, self.dtype
        self.fingerprint = hashlib.sha256(repr(identity).encode() + secrets.token_bytes(16)).digest()

    def check(self, step: pb.Step) -> steps.CheckedStep:
        return steps.check(step, self._rules)

    def receive_buffer(self, step: steps.CheckedStep) -> Tensor:
        """Bytes for the step's incoming activations, end to end."""
        elements = len(step.token_ids) * sum(self._rules.activations.values())
        return torch.empty(elements * self._ops.dtype.itemsize, dtype=torch.uint8)

    def run(self, step: steps.CheckedStep, received: Tensor) -> Output:
        started = time.perf_counter()
        metadata = Metadata(step)
        buffer = torch.empty(metadata.size, dtype=torch.int32)
        metadata.write(buffer.numpy())
        buffer = buffer.to(self._device)
        layout = metadata.layout(buffer, self._cache.page_size, int(step.context_lens.max()))
        batch = Batch(
            token_ids=metadata.section(buffer, "token_ids"),
            positions=metadata.section(buffer, "positions"),
            slots=layout.slots,
            caches=self._cache.layers,
            attend=self._backends.prepare(layout),
        )
        activations = self._model.forward(batch, self._unpack(received.to(self._device), len(step.token_ids)))
        if self.is_last:
            tensors = self._sample(activations, metadata, buffer, step.top_logprobs) if len(step.rows) else {}
        else:
            tensors = {name: tensor.to(self._ops.dtype) for name, tensor in activations.items()}
        return Output({name: tensor.cpu() for name, tensor in tensors.items()}, time.perf_counter() - started)

    def _unpack(self, received: Tensor, tokens: int) -> Activations:
        activations, at = {}, 0
        for name, width in self._rules.activations.items():
            tensor = received.view(self._ops.dtype)[at : at + tokens * width]
            activations[name] = tensor.view(tokens, width).to(self._ops.activation_dtype)
            at += tokens * width
        return activations

    def _sample(self, activations: Activations, metadata: Metadata, buffer: Tensor, top: int) -> dict[str, Tensor]:
        rows = metadata.section(buffer, "rows")
        logits = self._model.logits({name: tensor.index_select(0, rows) for name, tensor in activations.items()})
        tokens, log_total = self._ops.sample(logits, metadata.sampling(buffer))
        result = {"token_ids": tokens, "logprobs": logits.gather(1, tokens[:, None].long())[:, 0] - log_total}
        if top:
            values, ids = logits.topk(top)
            result |= {"top_token_ids": ids.int(), "top_logprobs": values - log_total[:, None]}
        return result

    def _use_cache(self, page_size: int, pages: int) -> None:
        self._cache = PagedCache(self._shapes, page_size, pages, self._device)
        activations = self._config.activations(self._layers.start)
        self._rules = steps.StepRules(self._limits, self._config.vocab_size, page_size, pages, self.dtype, activations)

    def _rehearse(self, lengths: list[int], first_start: int = 0) -> None:
        step = self.check(steps.rehearsal(self._rules, lengths, first_start))
        self.run(step, self.receive_buffer(step).zero_())

    def _measure_working_bytes(self, weight_bytes: int) -> int:
        if self._device.type != "cuda":
            return _CPU_WORKING_BYTES
        limits = self._limits
        longest = min(limits.tokens - limits.sequences + 1, limits.context)
        torch.cuda.reset_peak_memory_stats(self._device)
        self._rehearse([longest] + [1] * (limits.sequences - 1), first_start=limits.context - longest)
        return torch.cuda.max_memory_reserved(self._device) - weight_bytes + _CUDA_SLACK_BYTES
