"""Describes a model from its config, checks its checkpoint, and loads a range of its layers."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

import torch
from huggingface_hub import constants

from stagewise_kernels.packing import FP8
from stagewise_kernels.reference import Ops
from stagewise_proto import files
from stagewise_proto.errors import StagewiseError, listing
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.checkpoint import formats, shards
from stagewise_stage.checkpoint.tensors import Checkpoint, RandomTensors
from stagewise_stage.generic.refusals import explaining
from stagewise_stage.model_sizes import ModelSizes
from stagewise_stage.models import has_family, parse_config
from stagewise_stage.models.base import LayerShape, Model, ModelConfig, share_of
from stagewise_stage.models.prediction import PredictionConfig
from stagewise_stage.parallel.collectives import Collectives
from stagewise_stage.parallel.partition import WHOLE, TensorRank
from stagewise_stage.progress import Progress
from stagewise_stage.weights.factory import Manifest, Storage, Weights

if TYPE_CHECKING:
    from stagewise_stage.generic.generic_config import GenericConfig

DTYPES: Final = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LAYER_PREFIX = re.compile(r"(.*?\.)??layers\.\d+\.")
_QUANTIZATION_BITS: Final = {"int4": 4, "fp8": 8}
_ANY_MATRIX_SIZE = 128  # For asking a format how many bits it has, which does not depend on the size.


def config_of(raw: dict[str, Any]) -> ModelConfig:
    """Return the config of the family that a config.json names, or of the generic path if there is no such family."""
    return _generic_config(raw) or parse_config(raw)


def _generic_config(raw: dict[str, Any]) -> "GenericConfig | None":
    """Return the config for the generic path, or None if the model has a family of its own."""
    if has_family(raw):
        return None
    with explaining(str(raw.get("model_type"))):  # Another version of transformers may lack what this imports.
        from stagewise_stage.generic.generic_config import parse_generic_config  # Importing transformers takes seconds.
    return parse_generic_config(raw)


class Loader:
    """Reads one model, with the dtype and the quantization that a router has asked for."""

    def __init__(self, spec: pb.ModelSpec, device: torch.device, expert_parallel: bool = False) -> None:
        raw = files.read_config(spec.source)
        generic = _generic_config(raw)
        config = generic or parse_config(raw)
        self.dtype = config.dtype if spec.dtype == "auto" else spec.dtype
        if self.dtype not in DTYPES:
            raise StagewiseError(f"The dtype {self.dtype!r} is not supported. Set --dtype to one of {listing(DTYPES)}.")
        if spec.quantization not in ("", *_QUANTIZATION_BITS):
            raise StagewiseError(f"--quantization must be one of {listing(_QUANTIZATION_BITS)}.")

        self._can_fetch = bool(spec.source.revision) and not constants.HF_HUB_OFFLINE
        stored_formats = formats.parse(config.quantization_config)
        stored_dtype = DTYPES.get(config.dtype, torch.float32)
        self._source = RandomTensors(stored_dtype, device) if spec.random_weights else Checkpoint(spec.source)
        self._storage = Storage(
            source=self._source,
            dtype=stored_dtype,
            formats=stored_formats,
            quantization="" if stored_formats.readers else spec.quantization,
            expert_layout=spec.expert_layout,
            imitate=spec.random_weights,
            expert_parallel=spec.expert_parallel or expert_parallel,
        )
        weights = Weights(Ops(device, stored_dtype), self._storage, Collectives())
        self.raw_config = raw
        self._is_drafter = spec.role != pb.ModelSpec.ROLE_TARGET
        if not self._is_drafter:  # A drafter is quantized by default, so there it is no mistake.
            _refuse_to_quantize_again(spec, weights)
        stored_names = self._source.names if isinstance(self._source, Checkpoint) else ()
        self.generic = generic.with_tensors(stored_names) if generic else None  # The config, on the generic path.
        self.config = self.generic or _with_head_as_stored(config.with_names_as_stored(weights), weights)
        prediction = PredictionConfig.of(self.config, weights)
        self._has_prediction_layer = prediction is not None and not spec.random_weights
        if spec.role == pb.ModelSpec.ROLE_PREDICTION_LAYER:
            if prediction is None:
                raise StagewiseError(f"{spec.source.name} has no prediction layer that Stagewise can run.")
            self.config = prediction
        self.layer_shapes = self.config.layer_shapes(FP8 if spec.fp8_cache else DTYPES[self.dtype])

    def layers(self, wanted: pb.LayerRange) -> range:
        """Return the wanted layers as a range, or raise if the model does not have them."""
        count = self.config.num_hidden_layers
        if not wanted.start < wanted.end <= count:
            raise StagewiseError(f"Layers {wanted.start}:{wanted.end} are not within 0:{count}.")
        for cut in wanted.start, wanted.end:
            if cut < count and self.config.needs_previous_layer(cut):
                raise StagewiseError(
                    f"Layers {wanted.start}:{wanted.end} would part layer {cut} from the one before, whose work it "
                    "reuses. Cut the model at another layer."
                )
        return range(wanted.start, wanted.end)

    def shapes_on(self, rank: TensorRank) -> list[LayerShape]:
        """Return the shape of a rank's share of each layer."""
        return [share_of(shape, rank.for_layer(index)) for index, shape in enumerate(self.layer_shapes)]

    def describe(self, ops: Ops, ranks: int = 1) -> pb.ModelDescription:
        """Return the sizes from which a router splits the model, for a stage of so many ranks. No weight is read."""
        sizes = self._sizes(ops)
        tensor_ranks = self._ranks(ranks)
        present = [self._source.are_here(sizes.whole_layer(index).needs) for index in range(len(self.layer_shapes))]
        description = sizes.describe(WHOLE)
        description.dtype = self.dtype
        description.can_fetch = self._can_fetch
        description.has_prediction_layer = self._has_prediction_layer
        for layer, is_present in zip(description.layers, present, strict=True):
            layer.present = is_present
        description.rank_shares.extend(map(sizes.describe, tensor_ranks))
        return description

    def check(self, layers: range, ops: Ops, ranks: int = 1) -> pb.CheckReply:
        """Check these layers' tensors from headers alone, and return their size and what is still to download."""
        sizes = self._sizes(ops)
        reply = self._reply_to_check(self._checked_manifest(layers, sizes))
        reply.rank_weight_bytes.extend(sizes.weight_bytes(layers, rank) for rank in self._ranks(ranks))
        return reply

    def fetch(self, layers: range, ops: Ops, progress: Progress) -> Manifest:
        """Check these layers, download those of their files that are not on this host, and return their manifest."""
        manifest = self._checked_manifest(layers, self._sizes(ops))
        self._fetch(manifest, progress)
        return manifest

    def load(self, layers: range, ops: Ops, progress: Progress, collectives: Collectives) -> tuple[Model, int]:
        """Fetch these layers, and load this rank's share of them. Return that, and the bytes that its weights take."""
        manifest = self.fetch(layers, ops, progress)
        if collectives.rank != WHOLE:
            manifest = self._sizes(ops).manifest(layers, collectives.rank)
        progress.begin("loading", manifest.nbytes)
        return self.config.build(layers, Weights(ops, self._storage, collectives, progress)), manifest.nbytes

    def manifest(self, ops: Ops) -> Manifest:
        """Return an empty manifest of this checkpoint."""
        return Manifest(ops, self._storage, WHOLE)

    def check_part(self, build: Callable[[Weights], object], ops: Ops) -> tuple[Manifest, pb.CheckReply]:
        """Check the tensors of a part that is no layer, such as a vision tower, by building it against a manifest."""

        def list_tensors() -> Manifest:
            manifest = self.manifest(ops)
            build(manifest)
            return manifest

        manifest = list_tensors()
        if isinstance(self._source, Checkpoint):
            self._source.inspect(manifest.needs)
            manifest = list_tensors()  # The headers have settled each matrix's format.
            self._source.require(manifest.needs, is_known=lambda name: True)  # The layers' checks see to all others.
        return manifest, self._reply_to_check(manifest)

    def fetch_part(self, manifest: Manifest, ops: Ops, progress: Progress) -> Weights:
        """Download the files of a part that has been checked, and return the weights to build it with."""
        self._fetch(manifest, progress)
        progress.begin("loading", manifest.nbytes)
        return Weights(ops, self._storage, Collectives(), progress)

    def _reply_to_check(self, manifest: Manifest) -> pb.CheckReply:
        reply = pb.CheckReply(weight_bytes=manifest.nbytes)
        if isinstance(self._source, Checkpoint) and (downloads := self._source.downloads(manifest.needs)):
            reply.MergeFrom(pb.CheckReply(downloads=downloads, disk=shards.cache_disk()))
        return reply

    def _fetch(self, manifest: Manifest, progress: Progress) -> None:
        if isinstance(self._source, RandomTensors):
            self._source.needs = manifest.needs
        else:
            self._source.fetch(manifest.needs, progress)

    def _sizes(self, ops: Ops) -> ModelSizes:
        return ModelSizes(self.config, self.layer_shapes, self._storage, ops)

    def _ranks(self, count: int) -> list[TensorRank]:
        """Return the ranks whose shares are to be listed, which for a stage of one rank, or a drafter, is none."""
        if self._is_drafter:
            return []
        if count > 1 and self.generic:
            raise StagewiseError(
                f"Its {count} ranks cannot share this model, because the generic path has no tensor parallelism. "
                "Start it without --tensor-parallel-size, and add stages."
            )
        if count > self.config.max_ranks:
            raise StagewiseError(
                f"Its {count} ranks cannot share this model, which has a layer of only {self.config.max_ranks} heads. "
                f"Start it with --tensor-parallel-size {self.config.max_ranks} or less, and add stages."
            )
        return [TensorRank(index, count) for index in range(count)] if count > 1 else []

    def _checked_manifest(self, layers: range, sizes: ModelSizes) -> Manifest:
        """Return the manifest of these layers, or raise if the checkpoint does not match it."""
        manifest = sizes.manifest(layers)
        if not isinstance(self._source, Checkpoint):
            return manifest
        # The first manifest tells which shards matter. Their headers settle each matrix's format for the second.
        self._source.inspect(manifest.needs)
        manifest = sizes.manifest(layers)

        manifests = manifest, sizes.embedding(), sizes.head()
        known = {name for each in manifests for name in (*each.needs, *each.spares)}
        config = self.config
        others = {config.layer_prefix(i) for i in range(config.num_hidden_layers) if i not in layers}

        def is_known(name: str) -> bool:
            if self.generic:
                return name in known or self.generic.leaves_unread(layers, name)
            prefix = _LAYER_PREFIX.match(name)
            if prefix and prefix.group() in others:
                return True  # The stage that loads that layer checks it.
            return name in known or config.skips(name)

        self._source.require(manifest.needs, is_known)
        return manifest


def _refuse_to_quantize_again(spec: pb.ModelSpec, weights: Weights) -> None:
    """Raise if --quantization asks for another number of bits than a quantized checkpoint has."""
    stored = weights.storage.formats
    typical = stored.typical(weights.location("", _ANY_MATRIX_SIZE, _ANY_MATRIX_SIZE))
    if typical and spec.quantization and _QUANTIZATION_BITS[spec.quantization] != typical.bits:
        raise StagewiseError(
            f"{spec.source.name} is already quantized, to {typical.bits} bits ({stored.method}). "
            "Leave out --quantization, or use the model's 16-bit checkpoint."
        )


def _with_head_as_stored(config: ModelConfig, weights: Weights) -> ModelConfig:
    """Correct a config that ties the output head to the embedding, if the checkpoint has tensors for the head."""
    if not (config.tie_word_embeddings and weights.holds(config.head_name)):
        return config
    if weights.holds(config.embedding_name):  # A fine-tune may have trained a head of its own.
        return config.model_copy(update={"tie_word_embeddings": False, "head_is_table": False})
    return config.model_copy(update={"head_is_table": True})  # Some exporters keep the one table under the head's name.
