"""What the API knows of the model's text: its tokenizer, chat format, grammars and sampling defaults."""

import functools
import random
from typing import Any

from stagewise_proto import files
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.settings import RouterSettings, sampling_defaults
from stagewise_router.text import fill_in
from stagewise_router.text.chat import detection
from stagewise_router.text.grammar import GrammarCompiler
from stagewise_router.text.text_threads import TextThreads
from stagewise_router.text.tokenizer import Tokenizer


class ModelText:
    """Loads from a model's folder all that is needed to turn requests into tokens, and tokens into replies."""

    def __init__(self, settings: RouterSettings, folder: pb.ModelSource) -> None:
        config = files.read_config(folder)
        generation_config = files.read_json(folder, "generation_config.json") or {}
        self.tokenizer = Tokenizer(folder)
        self.renderer = detection.choose_renderer(settings, self.tokenizer)
        self.chat_format = detection.choose_chat_format(settings, self.tokenizer)

        # The sampling options of a request that does not give its own.
        self.defaults: dict[str, Any] = {}
        if settings.model_defaults:
            self.defaults.update(sampling_defaults(generation_config, "generation_config.json"))
        self.defaults.update(settings.sampling_overrides)
        self.seeds = random.Random(settings.seed)  # For requests that give no seed of their own.

        # The token that ends a turn is often not the tokenizer's own EOS, so every listed one counts.
        eos_ids = _token_ids(self.tokenizer.eos_id)
        for section in config, config.get("text_config") or {}, generation_config:
            eos_ids |= _token_ids(section.get("eos_token_id"))
        eos_ids |= self._ids_of(self.chat_format.stop_markers)
        eos_ids -= self._ids_of(self.chat_format.non_stop_markers)
        self.eos_ids = frozenset(eos_ids)
        # The special tokens that stay in a chat reply's text, for its parser to see.
        self.marker_ids = self._ids_of(self.chat_format.markers)
        self.fill_in = fill_in.find_format(self.tokenizer.added)
        self.fill_in_stop_ids = self._ids_of(self.fill_in.stop_markers if self.fill_in else ())
        # This holds the GIL for a second or more on a large vocabulary, so it must be done before any stream runs.
        self.grammars = GrammarCompiler(self.tokenizer, self.eos_ids)
        self.threads = TextThreads()
        # A reply with logprobs looks up some twenty tokens for each of its own. The vocabulary bounds this cache.
        self.token_bytes = functools.cache(self.tokenizer.token_bytes)

    def _ids_of(self, markers: tuple[str, ...]) -> frozenset[int]:
        """Return the token ids of those markers that are tokens of this model."""
        added = self.tokenizer.added
        return frozenset(added[marker] for marker in markers if marker in added)


def _token_ids(entry: object) -> set[int]:
    """Return the ids in a config's entry, which may be one id, a list of them or null."""
    listed = entry if isinstance(entry, list) else [entry]
    return {each for each in listed if isinstance(each, int)}
