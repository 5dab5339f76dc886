"""One pass through a stage's layers, for a step whose metadata is on the device."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import Tensor

from stagewise_kernels.side_cache import RowPages, SideAccess
from stagewise_stage.execution.backend_map import BackendMap, PreparedBackends
from stagewise_stage.execution.cache_tensors import CacheTensors
from stagewise_stage.models.base import Activations, BackendCall, Dispatch, ForwardBatch, ImageEmbeddings, Model
from stagewise_stage.models.layer_groups import LayerGroups
from stagewise_stage.step.metadata import Metadata


@dataclass(frozen=True)
class ForwardPass:
    """Runs a stage's layers, and gives each of them its backend and its part of the cache."""

    model: Model
    layers: range
    backends: BackendMap
    cache: CacheTensors
    groups: LayerGroups

    def __call__(
        self,
        metadata: Metadata,
        buffer: Tensor,
        inputs: Activations,
        cut: Dispatch | None = None,
        images: ImageEmbeddings | None = None,
    ) -> Activations:
        """Run the layers on a step whose metadata is in `buffer`, and return their outputs.

        A graph passes `cut`, which gets the calls of the backends that no graph can hold.
        """
        outside = self.backends.uncapturable(metadata.size.kind) if cut else set()
        inside = [layer for layer in self.layers if layer not in outside]
        padded = metadata.pad_to is not None
        prepared = self._prepare(inside, metadata, buffer, padded)
        pages_in = _row_pages(metadata, buffer, padded)

        def dispatch(layer: int, call: BackendCall, *rows: Tensor) -> Tensor:
            if cut and layer in outside:
                return cut(layer, call, *rows)
            return call(prepared[layer], *rows)

        slots = {group: metadata.section(buffer, f"slots{group}") for group in metadata.step.tables}
        batch = ForwardBatch(
            token_ids=metadata.section(buffer, "token_ids"),
            positions=metadata.section(buffer, "positions"),
            slots={layer: slots[self.groups.of_layer[layer]] for layer in self.cache.paged},
            caches=self.cache.paged,
            states=self.cache.states,
            dispatch=dispatch,
            side=functools.partial(self._side, pages_in),
            row_pages=lambda layer: pages_in(self.groups.of_layer[layer]),
            images=images,
            rotary_positions=metadata.rotary_positions(buffer),
        )
        return self.model.forward(batch, inputs)

    def look_up_on_host(self, metadata: Metadata, host_buffer: Tensor) -> Activations:
        """Return the inputs that the model computes on the host, for a step whose metadata is in `host_buffer`."""
        token_ids = metadata.section(host_buffer, "token_ids")[: len(metadata.step.token_ids)]
        pages_in = _row_pages(metadata, host_buffer, padded=False)
        return self.model.look_up_on_host(token_ids, functools.partial(self._side, pages_in))

    def prepare_outside(self, metadata: Metadata, buffer: Tensor) -> PreparedBackends:
        """Prepare the backends that a graph cannot hold. They see the step without its padding."""
        return self._prepare(self.backends.uncapturable(metadata.size.kind), metadata, buffer, padded=False)

    def _side(self, pages_in: Callable[[int], RowPages], layer: int, name: str) -> SideAccess:
        cache = self.cache.sides[layer, name]
        return SideAccess(cache, pages_in(self.groups.of_side[cache.shape]))

    def _prepare(self, layers: Collection[int], metadata: Metadata, buffer: Tensor, padded: bool) -> PreparedBackends:
        return self.backends.prepare(
            layers,
            lambda layer: metadata.layout(buffer, self.groups.of_layer[layer], padded),
            metadata.size.kind,
        )


def _row_pages(metadata: Metadata, buffer: Tensor, padded: bool) -> Callable[[int], RowPages]:
    """Return a function that gives the step's pages in a cache group. They are worked out once, if a layer asks."""
    known: dict[int, RowPages] = {}

    def pages_in(group: int) -> RowPages:
        if group not in known:
            layout = metadata.layout(buffer, group, padded)
            known[group] = RowPages.of(layout, metadata.section(buffer, "positions")[: len(layout.slots)])
        return known[group]

    return pages_in
