"""From a model's name to its description, or to a range of its layers in memory."""

import math
from collections.abc import Collection
from typing import Final

import torch

from stagewise_kernels.reference import Ops
from stagewise_proto import files
from stagewise_proto.errors import StagewiseError, listing
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage import checkpoint
from stagewise_stage.models import parse_config
from stagewise_stage.models.base import Model, ModelConfig
from stagewise_stage.weights import Manifest, RandomTensors, Weights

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


def weight_bytes(config: ModelConfig, layers: range, ops: Ops, without: Collection[str] = ()) -> int:
    elements = sum(math.prod(shape) for name, shape in _shapes(config, layers).items() if name not in without)
    return elements * ops.weight_dtype(_stored_dtype(config)).itemsize


def describe(source: pb.ModelSource, config: ModelConfig, dtype: str, ops: Ops) -> pb.ModelDescription:
    count = config.num_hidden_layers
    embedding, head = weight_bytes(config, range(0), ops), weight_bytes(config, range(count, count), ops)
    ends = _shapes(config, range(0)) | _shapes(config, range(count, count))
    sizes = [weight_bytes(config, range(i, i + 1), ops, without=ends) for i in range(count)]
    return pb.ModelDescription(
        dtype=dtype,
        vocab_size=config.vocab_size,
        max_positions=config.max_positions,
        groups=[pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL)],
        layers=[
            pb.Layer(weight_bytes=size, cache_bytes_per_token=config.attention(i, ops.dtype).bytes_per_token)
            for i, size in enumerate(sizes)
        ],
        embedding_bytes=embedding,
        head_bytes=head,
        tied_embedding=config.tie_word_embeddings,
        digests=checkpoint.digests(source),
    )


def load(request: pb.LoadRequest, config: ModelConfig, layers: range, ops: Ops) -> Model:
    needed = _shapes(config, layers)
    if request.random_weights:
        return config.build(layers, Weights(ops, RandomTensors(needed, _stored_dtype(config), ops.device)))
    known = _shapes(config, range(config.num_hidden_layers)).keys() | config.skipped_tensors()
    return config.build(layers, Weights(ops, checkpoint.Checkpoint(request.model, needed, known)))
