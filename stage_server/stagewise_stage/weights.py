"""The factory through which a model gets its weights.

A model is built twice: against a `Manifest`, which notes names and shapes and allocates nothing, and, once
the checkpoint has been checked against those, against `Weights`.
"""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from stagewise_kernels.reference import Matrix, Ops
from stagewise_stage.checkpoint import Shape


class TensorSource(Protocol):
    def dtype(self, name: str) -> torch.dtype: ...

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]: ...


class RandomTensors:
    """For measuring speed without a checkpoint. Seeded by name, so that every split is the same model."""

    _BLOCK_ROWS = 4096

    def __init__(self, shapes: Mapping[str, Shape], dtype: torch.dtype, device: torch.device) -> None:
        self._shapes, self._dtype, self._device = shapes, dtype, device

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        rows, *columns = self._shapes[name]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean, spread = (0.0, columns[0] ** -0.5) if columns else (1.0, 0.1)
        for first in range(0, rows, self._BLOCK_ROWS):
            block = torch.empty(min(self._BLOCK_ROWS, rows - first), *columns, dtype=self._dtype, device=self._device)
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

    def vector(self, name: str, size: int) -> Tensor:
        vector = torch.empty(size, dtype=self.ops.activation_dtype, device=self.ops.device)
        for first, block in self._source.blocks(name):
            vector[first : first + len(block)] = block
        return vector

    def matrix(self, parts: Mapping[str, int], inputs: int) -> Matrix:
        """Stack tensors of the given heights, so that one product serves them all."""
        dtypes = {self._source.dtype(name) for name in parts}
        matrix = self.ops.matrix(sum(parts.values()), inputs, dtypes.pop() if len(dtypes) == 1 else torch.float32)
        offset = 0
        for name, outputs in parts.items():
            for first, block in self._source.blocks(name):
                matrix.fill(offset + first, block)
            offset += outputs
        return matrix

    def linear(self, parts: Mapping[str, int], inputs: int, bias: bool = False) -> Linear:
        matrix = self.matrix({f"{name}.weight": outputs for name, outputs in parts.items()}, inputs)
        biases = torch.cat([self.vector(f"{name}.bias", size) for name, size in parts.items()]) if bias else None
        return Linear(matrix, biases)


class Manifest(Weights):
    def __init__(self) -> None:
        self.ops = Ops(torch.device("cpu"), torch.float32)
        self.shapes: dict[str, Shape] = {}

    def vector(self, name: str, size: int) -> Tensor:
        self.shapes[name] = (size,)
        return torch.empty(0)

    def matrix(self, parts: Mapping[str, int], inputs: int) -> Matrix:
        self.shapes |= {name: (outputs, inputs) for name, outputs in parts.items()}
        return Matrix(torch.empty(0))
