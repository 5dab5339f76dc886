"""From a model's name to its description, or to a range of its layers in memory."""

import math
from collections.abc import Collection
from typing import Final

import torch

from stagewise_kernels.layout import RecurrentShape
from stagewise_kernels.reference import Ops
from stagewise_proto import files
from stagewise_proto.errors import StagewiseError, listing
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage import checkpoint
from stagewise_stage.cache import Groups
from stagewise_stage.models import parse_config
from stagewise_stage.models.base import Model, ModelConfig
from stagewise_stage.weights import Manifest, RandomTensors, TensorSource, Weights

DTYPES: Final = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def read_config(source: pb.ModelSource) -> ModelConfig:
    return parse_config(files.read_config(source))


def resolve_dtype(name: str, config: ModelConfig) -> str:
    name = config.dtype if name == "auto" else name
    if name not in DTYPES:
        raise StagewiseError(f"The dtype {name!r} is not supported. Set --dtype to one of {listing(DTYPES)}.")
    return name


def _stored_dtype(config: ModelConfig) -> torch.dtype:
    return DTYPES.get(config.dtype, torch.float32)


def _shapes(config: ModelConfig, layers: range) -> dict[str, checkpoint.Shape]:
    manifest = Manifest()
    config.build(layers, manifest)
    return manifest.shapes


def _weight_bytes(config: ModelConfig, layers: range, ops: Ops, without: Collection[str] = ()) -> int:
    elements = sum(math.prod(shape) for name, shape in _shapes(config, layers).items() if name not in without)
    return elements * ops.weight_dtype(_stored_dtype(config)).itemsize


def describe(config: ModelConfig, dtype: str, ops: Ops) -> pb.ModelDescription:
    count = config.num_hidden_layers
    shapes = config.layer_shapes(ops.dtype)
    groups, ends = Groups(shapes), _shapes(config, range(0)) | _shapes(config, range(count, count))
    return pb.ModelDescription(
        dtype=dtype,
        vocab_size=config.vocab_size,
        max_positions=config.max_positions,
        groups=groups.rules,
        layers=[
            pb.Layer(
                weight_bytes=_weight_bytes(config, range(i, i + 1), ops, without=ends),
                group=groups.of_layer[i],
                cache_bytes_per_token=0 if isinstance(shape, RecurrentShape) else shape.bytes_per_token,
                state_bytes=shape.state_bytes if isinstance(shape, RecurrentShape) else 0,
            )
            for i, shape in enumerate(shapes)
        ],
        embedding_bytes=_weight_bytes(config, range(0), ops),
        head_bytes=_weight_bytes(config, range(count, count), ops),
        tied_embedding=config.tie_word_embeddings,
    )


def load(request: pb.LoadRequest, config: ModelConfig, layers: range, ops: Ops) -> tuple[Model, int]:
    """Return the layers and the bytes of their weights."""
    source: TensorSource
    if request.random_weights:
        source = RandomTensors(_shapes(config, layers), _stored_dtype(config), ops.device)
    else:
        source = stored = checkpoint.Checkpoint(request.model)
        if stored.has(config.head_name):  # A fine-tune may have trained its own head and left the config tied.
            config = config.model_copy(update={"tie_word_embeddings": False})
        known = _shapes(config, range(config.num_hidden_layers))
        stored.require(_shapes(config, layers), lambda name: name in known or config.skips(name))
    return config.build(layers, Weights(ops, source)), _weight_bytes(config, layers, ops)
