"""Lays a step's arrays end to end in one int32 buffer, so that a single copy takes them to the device."""

import numpy as np
import torch
from torch import Tensor

from stagewise_kernels.layout import PagedLayout, SamplingRows
from stagewise_stage.steps import CheckedStep, Ints

_ALIGNMENT = 4  # 16 bytes, which GPU kernels are compiled to expect.


class Metadata:
    def __init__(self, step: CheckedStep) -> None:
        self.query_lens = step.query_lens
        arrays = {
            "token_ids": step.token_ids,
            "positions": step.positions,
            "slots": step.slots,
            "query_starts": np.concatenate(([0], step.query_lens.cumsum()), dtype=np.int32),
            "context_lens": step.context_lens,
            "page_starts": step.page_starts,
            "pages": step.pages,
            "rows": step.rows,
            "temperatures": step.temperatures.view(np.int32),
            "top_ps": step.top_ps.view(np.int32),
            "top_ks": step.top_ks,
            "noise_keys": step.noise_keys.ravel(),
        }
        self._arrays = arrays
        self._sections: dict[str, slice] = {}
        self.size = 0
        for name, array in arrays.items():
            self._sections[name] = slice(self.size, self.size + len(array))
            self.size += len(array) + -len(array) % _ALIGNMENT

    def write(self, buffer: Ints) -> None:
        for name, array in self._arrays.items():
            buffer[self._sections[name]] = array

    def section(self, buffer: Tensor, name: str) -> Tensor:
        return buffer[self._sections[name]]

    def layout(self, buffer: Tensor, page_size: int, max_context: int) -> PagedLayout:
        names = "query_starts", "context_lens", "page_starts", "pages", "slots"
        tensors = {name: self.section(buffer, name) for name in names}
        return PagedLayout(page_size=page_size, host_query_lens=self.query_lens, max_context=max_context, **tensors)

    def sampling(self, buffer: Tensor) -> SamplingRows:
        return SamplingRows(
            temperatures=self.section(buffer, "temperatures").view(torch.float32),
            top_ps=self.section(buffer, "top_ps").view(torch.float32),
            top_ks=self.section(buffer, "top_ks"),
            keys=self.section(buffer, "noise_keys").view(-1, 2),
        )
