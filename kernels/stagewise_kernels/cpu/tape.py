"""A CPU's CUDA graph: one forward pass is recorded, and replayed on the same memory with next to no Python.

Weights evict the interpreter from the caches as they stream past, so Python between two kernels is very slow.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagewise_kernels.cpu import _native

_T = TypeVar("_T")
# These tell nothing of a tensor's values.
_LAYOUT = frozenset({"__get__", "__len__", "data_ptr", "is_contiguous", "size", "stride", "dim", "numel"})
_UNWRITTEN = frozenset({"empty", "empty_like", "new_empty"})
_IN_PLACE = re.compile(r"[a-z].*_|__setitem__|__i(?!nt|ndex|ter|nvert)[a-z]+__")
_SHAPED_BY_VALUES = frozenset({"nonzero", "unique", "masked_select", "repeat_interleave", "bincount"})


def _is_masked(index: object) -> bool:
    return any(getattr(part, "dtype", None) is torch.bool for part in (index if isinstance(index, tuple) else [index]))


class _Recorder(TorchFunctionMode):
    def __init__(self, context: "_native._Context") -> None:
        super().__init__()
        self.entries: list[Callable[[], object]] = []
        self.tensors: list[object] = []  # The entries hold their addresses.
        self.calls, self.replayable, self._context = bytearray(), True, context

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        again, name = functools.partial(func, *args, **kwargs or {}), func.__name__
        self.tensors += args, (result := again())
        if name in _LAYOUT or name in _UNWRITTEN:
            pass
        elif _IN_PLACE.fullmatch(name) or "out" in (kwargs or ()):
            self.add(again)
        elif not isinstance(result, Tensor) or name in _SHAPED_BY_VALUES or any(map(_is_masked, args[1:])):
            self.replayable = False  # Python may now take another path for other values.
        elif not (isinstance(args[0], Tensor) and args[0].untyped_storage() is result.untyped_storage()):
            self.add(lambda: result.copy_(again()))
        return result

    def add(self, *entries: Callable[[], object]) -> None:
        """After the kernels that have run since the last."""
        if self.calls:
            self.entries.append(functools.partial(_native.replay, self._context, bytes(self.calls)))
            self.calls.clear()
        self.entries += entries


def record(context: "_native._Context", run: Callable[[], _T]) -> Callable[[], _T]:
    """Something that does what `run` does. It is `run` itself if that looks at any tensor's values."""
    recorder = _Recorder(context)
    _native.record(context, recorder.calls)
    try:
        with recorder:
            outputs = run()
    finally:
        _native.record(context, None)
    recorder.add()

    def replay() -> _T:
        for entry in recorder.entries:
            entry()
        return outputs

    return replay if recorder.replayable else run
