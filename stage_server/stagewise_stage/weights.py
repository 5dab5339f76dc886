"""The factory through which a model gets its weights.

A model is built twice: against a `Manifest`, which notes names and shapes and allocates nothing, and, once
the checkpoint has been checked against those, against `Weights`.
"""

import copy
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from stagewise_kernels.reference import Matrix, MatrixStack, Ops
from stagewise_stage.checkpoint import Shape


class TensorSource(Protocol):
    def dtype(self, name: str) -> torch.dtype: ...

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """Yield (index, slice) along the first dimension."""


class RandomTensors:
    """For measuring speed without a checkpoint. Seeded by name, so that every split is the same model."""

    _BLOCK_ELEMENTS = 1 << 24

    def __init__(self, shapes: Mapping[str, Shape], dtype: torch.dtype, device: torch.device) -> None:
        self._shapes, self._dtype, self._device = shapes, dtype, device

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        rows, *rest = self._shapes[name]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean, spread = (0.0, max(rest) ** -0.5) if rest else (float("norm" in name), 0.02)
        step = max(1, self._BLOCK_ELEMENTS // math.prod(rest))
        for first in range(0, rows, step):
            block = torch.empty(min(step, rows - first), *rest, dtype=self._dtype, device=self._device)
            yield first, block.normal_(mean, spread, generator=generator)


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        out = self.matrix(x)
        return out if self.bias is None else out.add_(self.bias)


class Weights:
    def __init__(self, ops: Ops, source: TensorSource) -> None:
        self.ops = ops
        self._source = source
        self._prefix = ""

    def at(self, path: str) -> Self:
        """The same factory, with names relative to `path`."""
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{path}."
        return scoped

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A small tensor, as it is stored. By default it has the activations' type."""
        tensor = torch.empty(shape, dtype=dtype or self.ops.activation_dtype, device=self.ops.device)
        for first, block in self._source.blocks(self._prefix + name):
            tensor[first : first + len(block)] = block
        return tensor

    def matrix(self, parts: Mapping[str, int], inputs: int) -> Matrix:
        """Stack tensors of the given heights, so that one product serves them all."""
        matrix = self.ops.matrix(sum(parts.values()), inputs, self._stored(list(parts)))
        self._fill(matrix, parts)
        return matrix

    def linear(self, parts: Mapping[str, int], inputs: int, bias: bool = False) -> Linear:
        matrix = self.matrix({f"{name}.weight": outputs for name, outputs in parts.items()}, inputs)
        biases = torch.cat([self.tensor(f"{name}.bias", size) for name, size in parts.items()]) if bias else None
        return Linear(matrix, biases)

    def experts(self, count: int, parts: Mapping[str, int], inputs: int) -> MatrixStack:
        """From tensors named `N.part.weight` for each expert N."""
        each = _expert_parts(count, parts)
        stack = self.ops.matrix_stack(
            count, sum(parts.values()), inputs, self._stored([n for own in each for n in own])
        )
        for matrix, own in zip(stack.matrices, each, strict=True):
            self._fill(matrix, own)
        return stack

    def fused_experts(self, name: str, count: int, outputs: int, inputs: int, interleaved: bool = False) -> MatrixStack:
        """From one tensor of [experts, inputs, outputs]. Interleaved gate and up outputs become two halves."""
        stack = self.ops.matrix_stack(count, outputs, inputs, self._stored([name]))
        for first, block in self._source.blocks(self._prefix + name):
            for matrix, own in zip(stack.matrices[first:], block, strict=False):
                matrix.fill(0, (halves(own) if interleaved else own).T)
        return stack

    def _stored(self, names: Sequence[str]) -> torch.dtype:
        dtypes = {self._source.dtype(self._prefix + name) for name in names}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    def _fill(self, matrix: Matrix, parts: Mapping[str, int]) -> None:
        offset = 0
        for name, outputs in parts.items():
            for first, block in self._source.blocks(self._prefix + name):
                matrix.fill(offset + first, block)
            offset += outputs


def halves(interleaved: Tensor) -> Tensor:
    """The even entries of the last dimension, then the odd ones."""
    return torch.cat([interleaved[..., 0::2], interleaved[..., 1::2]], -1)


def _expert_parts(count: int, parts: Mapping[str, int]) -> list[dict[str, int]]:
    return [{f"{expert}.{name}.weight": outputs for name, outputs in parts.items()} for expert in range(count)]


class Manifest(Weights):
    def __init__(self) -> None:
        self.ops = Ops(torch.device("cpu"), torch.float32)
        self.shapes: dict[str, Shape] = {}
        self._prefix = ""

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self.shapes[self._prefix + name] = shape
        return torch.zeros(()).expand(shape)  # Not a meta tensor: arithmetic on those imports torch's compiler.

    def matrix(self, parts: Mapping[str, int], inputs: int) -> Matrix:
        self.shapes.update({self._prefix + name: (outputs, inputs) for name, outputs in parts.items()})
        return Matrix(torch.empty(0))

    def experts(self, count: int, parts: Mapping[str, int], inputs: int) -> MatrixStack:
        self.matrix({name: size for own in _expert_parts(count, parts) for name, size in own.items()}, inputs)
        return MatrixStack([])

    def fused_experts(self, name: str, count: int, outputs: int, inputs: int, interleaved: bool = False) -> MatrixStack:
        self.shapes[self._prefix + name] = (count, inputs, outputs)
        return MatrixStack([])
