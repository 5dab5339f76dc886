"""What the router knows of how a model sees: how it cuts an image, and how it writes one in a prompt."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from stagewise_proto import files
from stagewise_proto.errors import StagewiseError, listing
from stagewise_proto.image_geometry import GEOMETRIES, ImageGeometry, geometry_of
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.media.image_markup import MARKUPS, ImageMarkup
from stagewise_router.settings import RouterSettings

_log = logging.getLogger(__name__)
_PROCESSOR_FILE = "preprocessor_config.json"


@dataclass(frozen=True)
class ModelVision:
    """The settings of a model's image processor, and what follows from them."""

    processor: Mapping[str, Any]
    geometry: ImageGeometry
    markup: ImageMarkup

    @classmethod
    def read(cls, settings: RouterSettings, source: pb.ModelSource) -> Self | None:
        """Read a model's files. Return None if it takes only text or is to, and raise if it should see but cannot."""
        config = files.read_config(source)
        model_type = str(config.get("model_type"))
        if not settings.images_per_prompt:
            return None
        if model_type not in GEOMETRIES:
            if "vision_config" in config:
                raise StagewiseError(f"Stagewise has vision towers for {listing(GEOMETRIES)}, but not {model_type}.")
            return None
        if not isinstance(config.get("vision_config"), dict):
            raise StagewiseError("Its config.json has no vision_config. Use a complete copy of the model.")
        processor = _read_processor(source) | _known_overrides(settings.processor_overrides, GEOMETRIES[model_type])
        return cls(processor, geometry_of(config, processor), MARKUPS[model_type]())

    def check_tokens(self, added_tokens: Mapping[str, int]) -> None:
        """Raise unless a tokenizer with these added tokens can write an image."""
        if self.markup.pad not in added_tokens:
            raise StagewiseError(f"Its tokenizer lacks the token {self.markup.pad}. Use the model's own tokenizer.")

    def tower_spec(self, context: int) -> pb.TowerSpec:
        """Describe the tower for the first stage. No image can have more tokens than the longest request."""
        most_tokens = min(self.geometry.most_tokens, context)
        return pb.TowerSpec(processor_json=json.dumps(self.processor, sort_keys=True), most_tokens=most_tokens)


def _read_processor(source: pb.ModelSource) -> dict[str, Any]:
    """Return the image processor's settings. transformers 5 saves them inside another file, which it reads first."""
    nested = (files.read_json(source, "processor_config.json") or {}).get("image_processor")
    found = nested if isinstance(nested, dict) else files.read_json(source, _PROCESSOR_FILE)
    if found is None:
        raise StagewiseError(f"The model has no {_PROCESSOR_FILE}. Copy that of the original model beside config.json.")
    return found


def _known_overrides(overrides: Mapping[str, Any], geometry: type[ImageGeometry]) -> dict[str, Any]:
    """Return those settings of --mm-processor-kwargs that the family has, and warn of the others."""
    if unknown := overrides.keys() - geometry.adjustable:
        _log.warning(
            "--mm-processor-kwargs: %s has no effect. This model takes %s.",
            listing(unknown),
            listing(geometry.adjustable),
        )
    return {name: value for name, value in overrides.items() if name in geometry.adjustable}
