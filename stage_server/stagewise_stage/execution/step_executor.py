"""The one path that every step takes: from its bytes on the host, through the layers, to its outputs on the device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stagewise_kernels.reference import Ops
from stagewise_stage.execution import logits
from stagewise_stage.execution.activation_encoding import Encoding
from stagewise_stage.execution.forward import ForwardPass
from stagewise_stage.execution.graphs import StepGraphs
from stagewise_stage.execution.transfers import PendingOutput, Transfers
from stagewise_stage.models.base import Activations, ImageEmbeddings
from stagewise_stage.parallel.collectives import Collectives
from stagewise_stage.step.checked_step import CheckedStep, StepRules
from stagewise_stage.step.metadata import Metadata, StepSize


class LastStep(NamedTuple):
    """What the last stage has made of a step, still on the device."""

    activations: Activations  # The last layer's, for every row.
    token_ids: Tensor  # One for each sampled row.


class StepExecutor:
    """Runs steps on one cache. A stage makes a new one whenever it makes a new cache."""

    latest: LastStep  # On the last stage, each step sets it. A prediction layer goes on from there.

    def __init__(
        self,
        forward: ForwardPass,
        rules: StepRules,
        ops: Ops,
        transfers: Transfers,
        encoding: Encoding,
        collectives: Collectives,
    ) -> None:
        self.forward = forward
        self.rules = rules
        self.ops = ops
        self.collectives = collectives
        self._transfers = transfers
        self._encoding = encoding
        self.graphs: StepGraphs | None = None  # Set by the warm-up.

    def receive_buffer(self, step: CheckedStep) -> Tensor:
        """Make room for the bytes of the step's incoming activations, end to end.

        The first stage has none. There the buffer is for the embeddings of the step's images.
        """
        if step.image_rows is not None:
            size = len(step.image_rows) * self.rules.image_width * self.ops.activation_dtype.itemsize
            return self._transfers.host_buffer((size,), torch.uint8)
        size = len(step.token_ids) * sum(map(self._encoding.row_bytes, self.rules.activations.values()))
        return self._transfers.host_buffer((size,), torch.uint8)

    def run(self, step: CheckedStep, received: Tensor) -> PendingOutput:
        """Start a step on the bytes that `receive_buffer` holds, and return a function that waits for its output."""
        return self._transfers.run(lambda: self._compute(step, received))

    def run_dummy_step(self, step: CheckedStep) -> None:
        """Run a step on activations of zero, and wait for it."""
        self.run(step, self.receive_buffer(step).zero_())()

    def padded_size(self, step: CheckedStep) -> StepSize | None:
        """Return the size of the graph that would run this step, or None if it runs eagerly."""
        if step.image_rows is not None:  # Graphs embed every token by its id.
            return None
        return self.graphs.size_for(step) if self.graphs else None

    def through_layers(
        self,
        step: CheckedStep,
        inputs: Activations,
        pad_to: StepSize | None,
        replay: bool = True,
        images: ImageEmbeddings | None = None,
    ) -> tuple[Activations, Metadata, Tensor]:
        """Run the layers, and return their outputs, the step's metadata, and the buffer on the device that holds it.

        With `pad_to`, the step goes through the graph of that size. Without `replay`, that graph's kernels are
        launched one by one instead.
        """
        metadata = Metadata(step, self.rules, pad_to)
        staged = self._transfers.host_buffer((metadata.length,), torch.int32)
        metadata.write(staged.numpy())
        self.forward.cache.copy_states(step.state_copies)
        if self.forward.cache.uses_host:
            inputs = inputs | self._looked_up_on_host(metadata, staged)
        if self.graphs and pad_to:
            buffer = self.graphs.buffer[: metadata.length].copy_(staged, non_blocking=True)
            return self.graphs.run(metadata, inputs, replay), metadata, buffer
        buffer = staged.to(self.ops.device, non_blocking=True)
        return self.forward(metadata, buffer, inputs, images=images), metadata, buffer

    def _compute(self, step: CheckedStep, received: Tensor) -> dict[str, Tensor]:
        """Return the encoded activations for the next stage, or on the last stage the fields of a Result.

        Every rank arrives at the same output, and only rank 0 has a use for it.
        """
        inputs = self._unpack(received, len(step.token_ids))
        images = self._image_embeddings(step, received)
        outputs, metadata, buffer = self.through_layers(step, inputs, self.padded_size(step), images=images)
        is_rank_0 = self.collectives.rank.index == 0
        if self.rules.has_logits:
            result = self._sample(outputs, metadata, buffer)  # All ranks take part, as each has a share of the head.
            self.latest = LastStep(outputs, result.get("token_ids", buffer[:0]))
            return result if is_rank_0 else {}
        return {name: self._encoding.encode(outputs[name]) for name in self.rules.outputs} if is_rank_0 else {}

    def _looked_up_on_host(self, metadata: Metadata, staged: Tensor) -> Activations:
        """Let the model compute its inputs from the host's memory, and copy those to the device."""
        inputs = {}
        for name, tensor in self.forward.look_up_on_host(metadata, staged).items():
            pinned = self._transfers.host_buffer(tensor.shape, self.ops.activation_dtype).copy_(tensor)
            inputs[name] = pinned.to(self.ops.device, non_blocking=True)
        return inputs

    def _unpack(self, received: Tensor, tokens: int) -> Activations:
        """Move the received bytes to the device, and decode them into the tensors that the first layer takes."""
        widths = self.rules.activations
        if not widths:
            return {}
        sizes = [tokens * self._encoding.row_bytes(width) for width in widths.values()]
        parts = self._on_every_rank(received).split(sizes)
        return {
            name: self._encoding.decode(part.view(tokens, -1), width).to(self.ops.activation_dtype)
            for (name, width), part in zip(widths.items(), parts, strict=True)
        }

    def _image_embeddings(self, step: CheckedStep, received: Tensor) -> ImageEmbeddings | None:
        """Move the embeddings of the step's images to the device, if it has any."""
        if step.image_rows is None:
            return None
        vectors = self._on_every_rank(received).view(self.ops.activation_dtype).view(-1, self.rules.image_width)
        return ImageEmbeddings(self.upload(step.image_rows.astype(np.int64)), vectors)

    def _on_every_rank(self, received: Tensor) -> Tensor:
        """Return the bytes that rank 0 has received, on this rank's device."""
        if self.collectives.rank.index == 0:
            on_device = self._transfers.upload(received)
        else:
            on_device = torch.empty_like(received, device=self.ops.device)
        return self.collectives.broadcast_(on_device)

    def _sample(self, activations: Activations, metadata: Metadata, buffer: Tensor) -> dict[str, Tensor]:
        """Score prompts and sample tokens, computing logits only for the rows that need them."""
        step = metadata.step
        model = self.forward.model

        def logits_of(rows: Tensor) -> Tensor:
            return model.logits({name: tensor.index_select(0, rows) for name, tensor in activations.items()})

        result = logits.score(logits_of, step.scoring, self.upload) if step.scoring else {}
        if len(step.rows):
            step_logits = logits_of(metadata.section(buffer, "rows"))
            sampling = metadata.sampling(buffer)
            result |= logits.sample(self.ops, step_logits, sampling, step.adjustments, step.top_logprobs, self.upload)
        return result

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        """Copy an array to the device by way of pinned memory. From any other, the copy may wait for the device."""
        staged = self._transfers.host_buffer(array.shape, getattr(torch, array.dtype.name))
        staged.numpy()[...] = array
        return staged.to(self.ops.device, non_blocking=True)
