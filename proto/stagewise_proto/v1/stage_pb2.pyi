from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LayerRange(_message.Message):
    __slots__ = ("start", "end")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StageInfo(_message.Message):
    __slots__ = ("stage_id", "protocol_revision", "version", "device", "advertised_address", "pinned_layers", "loaded", "epoch", "steps_done", "pulse", "features", "free_shared_bytes")
    STAGE_ID_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_REVISION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ADVERTISED_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PINNED_LAYERS_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEPS_DONE_FIELD_NUMBER: _ClassVar[int]
    PULSE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    FREE_SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    stage_id: str
    protocol_revision: int
    version: str
    device: Device
    advertised_address: str
    pinned_layers: LayerRange
    loaded: LoadReply
    epoch: int
    steps_done: int
    pulse: Pulse
    features: _containers.RepeatedScalarFieldContainer[str]
    free_shared_bytes: int
    def __init__(self, stage_id: _Optional[str] = ..., protocol_revision: _Optional[int] = ..., version: _Optional[str] = ..., device: _Optional[_Union[Device, _Mapping]] = ..., advertised_address: _Optional[str] = ..., pinned_layers: _Optional[_Union[LayerRange, _Mapping]] = ..., loaded: _Optional[_Union[LoadReply, _Mapping]] = ..., epoch: _Optional[int] = ..., steps_done: _Optional[int] = ..., pulse: _Optional[_Union[Pulse, _Mapping]] = ..., features: _Optional[_Iterable[str]] = ..., free_shared_bytes: _Optional[int] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("device", "process_id", "busy", "stalled_seconds", "collective_seconds")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    STALLED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    device: Device
    process_id: int
    busy: bool
    stalled_seconds: float
    collective_seconds: float
    def __init__(self, device: _Optional[_Union[Device, _Mapping]] = ..., process_id: _Optional[int] = ..., busy: bool = ..., stalled_seconds: _Optional[float] = ..., collective_seconds: _Optional[float] = ...) -> None: ...

class InspectRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Inspection(_message.Message):
    __slots__ = ("state", "model", "layers", "backends", "device", "weight_bytes", "pools", "next_stage", "pulse", "counters", "recent_steps", "ranks")
    class BackendsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    STATE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    BACKENDS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    NEXT_STAGE_FIELD_NUMBER: _ClassVar[int]
    PULSE_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    RECENT_STEPS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    state: str
    model: str
    layers: str
    backends: _containers.ScalarMap[int, str]
    device: Device
    weight_bytes: int
    pools: _containers.RepeatedCompositeFieldContainer[Pool]
    next_stage: str
    pulse: Pulse
    counters: Counters
    recent_steps: _containers.RepeatedCompositeFieldContainer[StepRecord]
    ranks: _containers.RepeatedCompositeFieldContainer[RankMemory]
    def __init__(self, state: _Optional[str] = ..., model: _Optional[str] = ..., layers: _Optional[str] = ..., backends: _Optional[_Mapping[int, str]] = ..., device: _Optional[_Union[Device, _Mapping]] = ..., weight_bytes: _Optional[int] = ..., pools: _Optional[_Iterable[_Union[Pool, _Mapping]]] = ..., next_stage: _Optional[str] = ..., pulse: _Optional[_Union[Pulse, _Mapping]] = ..., counters: _Optional[_Union[Counters, _Mapping]] = ..., recent_steps: _Optional[_Iterable[_Union[StepRecord, _Mapping]]] = ..., ranks: _Optional[_Iterable[_Union[RankMemory, _Mapping]]] = ...) -> None: ...

class Pool(_message.Message):
    __slots__ = ("group", "kind", "span", "layers", "pages", "page_size", "bytes")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    group: int
    kind: str
    span: int
    layers: _containers.RepeatedScalarFieldContainer[int]
    pages: int
    page_size: int
    bytes: int
    def __init__(self, group: _Optional[int] = ..., kind: _Optional[str] = ..., span: _Optional[int] = ..., layers: _Optional[_Iterable[int]] = ..., pages: _Optional[int] = ..., page_size: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class Counters(_message.Message):
    __slots__ = ("steps", "tokens", "received_bytes", "sent_bytes", "wait_seconds", "compute_seconds", "send_seconds")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SEND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    steps: int
    tokens: int
    received_bytes: int
    sent_bytes: int
    wait_seconds: float
    compute_seconds: float
    send_seconds: float
    def __init__(self, steps: _Optional[int] = ..., tokens: _Optional[int] = ..., received_bytes: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., wait_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., send_seconds: _Optional[float] = ...) -> None: ...

class StepRecord(_message.Message):
    __slots__ = ("number", "tokens", "sequences", "seconds_ago", "wait_ms", "compute_ms", "send_ms", "sent_bytes")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_AGO_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_MS_FIELD_NUMBER: _ClassVar[int]
    SEND_MS_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    number: int
    tokens: int
    sequences: int
    seconds_ago: float
    wait_ms: float
    compute_ms: float
    send_ms: float
    sent_bytes: int
    def __init__(self, number: _Optional[int] = ..., tokens: _Optional[int] = ..., sequences: _Optional[int] = ..., seconds_ago: _Optional[float] = ..., wait_ms: _Optional[float] = ..., compute_ms: _Optional[float] = ..., send_ms: _Optional[float] = ..., sent_bytes: _Optional[int] = ...) -> None: ...

class Beat(_message.Message):
    __slots__ = ("router_id", "lease_seconds", "is_needed")
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_NEEDED_FIELD_NUMBER: _ClassVar[int]
    router_id: str
    lease_seconds: float
    is_needed: bool
    def __init__(self, router_id: _Optional[str] = ..., lease_seconds: _Optional[float] = ..., is_needed: bool = ...) -> None: ...

class Pulse(_message.Message):
    __slots__ = ("progress", "stalled_seconds", "clock", "idle_seconds", "steps_received", "compiler_seconds", "ranks", "collectives", "compute_seconds", "is_leaving")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    STALLED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    COMPILER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_LEAVING_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    stalled_seconds: float
    clock: float
    idle_seconds: float
    steps_received: int
    compiler_seconds: float
    ranks: _containers.RepeatedCompositeFieldContainer[Rank]
    collectives: str
    compute_seconds: float
    is_leaving: bool
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., stalled_seconds: _Optional[float] = ..., clock: _Optional[float] = ..., idle_seconds: _Optional[float] = ..., steps_received: _Optional[int] = ..., compiler_seconds: _Optional[float] = ..., ranks: _Optional[_Iterable[_Union[Rank, _Mapping]]] = ..., collectives: _Optional[str] = ..., compute_seconds: _Optional[float] = ..., is_leaving: bool = ...) -> None: ...

class MeasureRequest(_message.Message):
    __slots__ = ("router_id",)
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    router_id: str
    def __init__(self, router_id: _Optional[str] = ...) -> None: ...

class Speed(_message.Message):
    __slots__ = ("bytes_per_second",)
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    bytes_per_second: float
    def __init__(self, bytes_per_second: _Optional[float] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("phase", "done_bytes", "total_bytes")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    phase: str
    done_bytes: int
    total_bytes: int
    def __init__(self, phase: _Optional[str] = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("name", "description", "id", "accelerator", "total_bytes", "free_bytes", "held_bytes", "processor")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ACCELERATOR_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    id: str
    accelerator: bool
    total_bytes: int
    free_bytes: int
    held_bytes: int
    processor: str
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., id: _Optional[str] = ..., accelerator: bool = ..., total_bytes: _Optional[int] = ..., free_bytes: _Optional[int] = ..., held_bytes: _Optional[int] = ..., processor: _Optional[str] = ...) -> None: ...

class ModelSource(_message.Message):
    __slots__ = ("name", "revision")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    name: str
    revision: str
    def __init__(self, name: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class ModelSpec(_message.Message):
    __slots__ = ("source", "dtype", "quantization", "fp8_cache", "expert_layout", "random_weights", "expert_parallel", "role")
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ROLE_TARGET: _ClassVar[ModelSpec.Role]
        ROLE_DRAFT_MODEL: _ClassVar[ModelSpec.Role]
        ROLE_PREDICTION_LAYER: _ClassVar[ModelSpec.Role]
    ROLE_TARGET: ModelSpec.Role
    ROLE_DRAFT_MODEL: ModelSpec.Role
    ROLE_PREDICTION_LAYER: ModelSpec.Role
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    FP8_CACHE_FIELD_NUMBER: _ClassVar[int]
    EXPERT_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    RANDOM_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    source: ModelSource
    dtype: str
    quantization: str
    fp8_cache: bool
    expert_layout: str
    random_weights: bool
    expert_parallel: bool
    role: ModelSpec.Role
    def __init__(self, source: _Optional[_Union[ModelSource, _Mapping]] = ..., dtype: _Optional[str] = ..., quantization: _Optional[str] = ..., fp8_cache: bool = ..., expert_layout: _Optional[str] = ..., random_weights: bool = ..., expert_parallel: bool = ..., role: _Optional[_Union[ModelSpec.Role, str]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: ModelSpec
    def __init__(self, model: _Optional[_Union[ModelSpec, _Mapping]] = ...) -> None: ...

class ModelDescription(_message.Message):
    __slots__ = ("dtype", "vocab_size", "max_positions", "groups", "layers", "embedding_bytes", "head_bytes", "tied_embedding", "digests", "can_fetch", "rank_shares", "has_prediction_layer", "drafter_bytes", "tower_bytes")
    class DigestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_BYTES_FIELD_NUMBER: _ClassVar[int]
    HEAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIED_EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    CAN_FETCH_FIELD_NUMBER: _ClassVar[int]
    RANK_SHARES_FIELD_NUMBER: _ClassVar[int]
    HAS_PREDICTION_LAYER_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOWER_BYTES_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    vocab_size: int
    max_positions: int
    groups: _containers.RepeatedCompositeFieldContainer[CacheGroup]
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    embedding_bytes: int
    head_bytes: int
    tied_embedding: bool
    digests: _containers.ScalarMap[str, str]
    can_fetch: bool
    rank_shares: _containers.RepeatedCompositeFieldContainer[ModelDescription]
    has_prediction_layer: bool
    drafter_bytes: int
    tower_bytes: int
    def __init__(self, dtype: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_positions: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[CacheGroup, _Mapping]]] = ..., layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ..., embedding_bytes: _Optional[int] = ..., head_bytes: _Optional[int] = ..., tied_embedding: bool = ..., digests: _Optional[_Mapping[str, str]] = ..., can_fetch: bool = ..., rank_shares: _Optional[_Iterable[_Union[ModelDescription, _Mapping]]] = ..., has_prediction_layer: bool = ..., drafter_bytes: _Optional[int] = ..., tower_bytes: _Optional[int] = ...) -> None: ...

class CacheGroup(_message.Message):
    __slots__ = ("kind", "span")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[CacheGroup.Kind]
        KIND_FULL: _ClassVar[CacheGroup.Kind]
        KIND_WINDOW: _ClassVar[CacheGroup.Kind]
        KIND_CHUNK: _ClassVar[CacheGroup.Kind]
        KIND_RECURRENT: _ClassVar[CacheGroup.Kind]
    KIND_UNSPECIFIED: CacheGroup.Kind
    KIND_FULL: CacheGroup.Kind
    KIND_WINDOW: CacheGroup.Kind
    KIND_CHUNK: CacheGroup.Kind
    KIND_RECURRENT: CacheGroup.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    kind: CacheGroup.Kind
    span: int
    def __init__(self, kind: _Optional[_Union[CacheGroup.Kind, str]] = ..., span: _Optional[int] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("weight_bytes", "group", "cache_bytes_per_token", "state_bytes", "input_bytes_per_token", "int8_input_bytes_per_token", "present", "needs_previous_layer", "side_caches", "mapped_bytes")
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    INPUT_BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    INT8_INPUT_BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    NEEDS_PREVIOUS_LAYER_FIELD_NUMBER: _ClassVar[int]
    SIDE_CACHES_FIELD_NUMBER: _ClassVar[int]
    MAPPED_BYTES_FIELD_NUMBER: _ClassVar[int]
    weight_bytes: int
    group: int
    cache_bytes_per_token: int
    state_bytes: int
    input_bytes_per_token: int
    int8_input_bytes_per_token: int
    present: bool
    needs_previous_layer: bool
    side_caches: _containers.RepeatedCompositeFieldContainer[SideCache]
    mapped_bytes: int
    def __init__(self, weight_bytes: _Optional[int] = ..., group: _Optional[int] = ..., cache_bytes_per_token: _Optional[int] = ..., state_bytes: _Optional[int] = ..., input_bytes_per_token: _Optional[int] = ..., int8_input_bytes_per_token: _Optional[int] = ..., present: bool = ..., needs_previous_layer: bool = ..., side_caches: _Optional[_Iterable[_Union[SideCache, _Mapping]]] = ..., mapped_bytes: _Optional[int] = ...) -> None: ...

class SideCache(_message.Message):
    __slots__ = ("group", "bytes_per_token")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    group: int
    bytes_per_token: int
    def __init__(self, group: _Optional[int] = ..., bytes_per_token: _Optional[int] = ...) -> None: ...

class ProbeRequest(_message.Message):
    __slots__ = ("address",)
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    address: str
    def __init__(self, address: _Optional[str] = ...) -> None: ...

class Link(_message.Message):
    __slots__ = ("stage_id", "round_trip_seconds", "bytes_per_second")
    STAGE_ID_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    stage_id: str
    round_trip_seconds: float
    bytes_per_second: float
    def __init__(self, stage_id: _Optional[str] = ..., round_trip_seconds: _Optional[float] = ..., bytes_per_second: _Optional[float] = ...) -> None: ...

class StepLimits(_message.Message):
    __slots__ = ("tokens", "sequences", "context")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    sequences: int
    context: int
    def __init__(self, tokens: _Optional[int] = ..., sequences: _Optional[int] = ..., context: _Optional[int] = ...) -> None: ...

class CheckRequest(_message.Message):
    __slots__ = ("model", "layers")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    model: ModelSpec
    layers: LayerRange
    def __init__(self, model: _Optional[_Union[ModelSpec, _Mapping]] = ..., layers: _Optional[_Union[LayerRange, _Mapping]] = ...) -> None: ...

class CheckReply(_message.Message):
    __slots__ = ("weight_bytes", "downloads", "disk", "rank_weight_bytes")
    class DownloadsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DOWNLOADS_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    RANK_WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    weight_bytes: int
    downloads: _containers.ScalarMap[str, int]
    disk: Disk
    rank_weight_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, weight_bytes: _Optional[int] = ..., downloads: _Optional[_Mapping[str, int]] = ..., disk: _Optional[_Union[Disk, _Mapping]] = ..., rank_weight_bytes: _Optional[_Iterable[int]] = ...) -> None: ...

class TowerSpec(_message.Message):
    __slots__ = ("processor_json", "most_tokens")
    PROCESSOR_JSON_FIELD_NUMBER: _ClassVar[int]
    MOST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    processor_json: str
    most_tokens: int
    def __init__(self, processor_json: _Optional[str] = ..., most_tokens: _Optional[int] = ...) -> None: ...

class CheckTowerRequest(_message.Message):
    __slots__ = ("model", "tower")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOWER_FIELD_NUMBER: _ClassVar[int]
    model: ModelSpec
    tower: TowerSpec
    def __init__(self, model: _Optional[_Union[ModelSpec, _Mapping]] = ..., tower: _Optional[_Union[TowerSpec, _Mapping]] = ...) -> None: ...

class CheckTowerReply(_message.Message):
    __slots__ = ("memory", "files")
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    memory: TowerMemory
    files: CheckReply
    def __init__(self, memory: _Optional[_Union[TowerMemory, _Mapping]] = ..., files: _Optional[_Union[CheckReply, _Mapping]] = ...) -> None: ...

class TowerMemory(_message.Message):
    __slots__ = ("weight_bytes", "working_bytes", "kept_tokens")
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKING_BYTES_FIELD_NUMBER: _ClassVar[int]
    KEPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    weight_bytes: int
    working_bytes: int
    kept_tokens: int
    def __init__(self, weight_bytes: _Optional[int] = ..., working_bytes: _Optional[int] = ..., kept_tokens: _Optional[int] = ...) -> None: ...

class ImagePiece(_message.Message):
    __slots__ = ("epoch", "image_id", "tokens", "kept_ids", "digest", "data")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    IMAGE_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    KEPT_IDS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    image_id: int
    tokens: int
    kept_ids: _containers.RepeatedScalarFieldContainer[int]
    digest: bytes
    data: bytes
    def __init__(self, epoch: _Optional[int] = ..., image_id: _Optional[int] = ..., tokens: _Optional[int] = ..., kept_ids: _Optional[_Iterable[int]] = ..., digest: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class EncodeImageReply(_message.Message):
    __slots__ = ("seconds", "error")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    error: str
    def __init__(self, seconds: _Optional[float] = ..., error: _Optional[str] = ...) -> None: ...

class Disk(_message.Message):
    __slots__ = ("id", "path", "free_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: str
    path: str
    free_bytes: int
    def __init__(self, id: _Optional[str] = ..., path: _Optional[str] = ..., free_bytes: _Optional[int] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ("model", "layers", "limits", "attention_backend", "enforce_eager", "router_id", "int8_activations", "kernel_check", "expert_parallel", "drafter", "tower")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_BACKEND_FIELD_NUMBER: _ClassVar[int]
    ENFORCE_EAGER_FIELD_NUMBER: _ClassVar[int]
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    INT8_ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    KERNEL_CHECK_FIELD_NUMBER: _ClassVar[int]
    EXPERT_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    TOWER_FIELD_NUMBER: _ClassVar[int]
    model: ModelSpec
    layers: LayerRange
    limits: StepLimits
    attention_backend: str
    enforce_eager: bool
    router_id: str
    int8_activations: bool
    kernel_check: str
    expert_parallel: bool
    drafter: ModelSpec
    tower: TowerSpec
    def __init__(self, model: _Optional[_Union[ModelSpec, _Mapping]] = ..., layers: _Optional[_Union[LayerRange, _Mapping]] = ..., limits: _Optional[_Union[StepLimits, _Mapping]] = ..., attention_backend: _Optional[str] = ..., enforce_eager: bool = ..., router_id: _Optional[str] = ..., int8_activations: bool = ..., kernel_check: _Optional[str] = ..., expert_parallel: bool = ..., drafter: _Optional[_Union[ModelSpec, _Mapping]] = ..., tower: _Optional[_Union[TowerSpec, _Mapping]] = ...) -> None: ...

class FetchReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LoadReply(_message.Message):
    __slots__ = ("layers", "backends", "page_multiple", "weight_bytes", "working_bytes", "kernels", "graphs", "load_id", "model", "model_layers", "kernel_check", "ranks", "generic_path", "drafter", "drafter_error", "tower", "tower_error")
    class BackendsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    BACKENDS_FIELD_NUMBER: _ClassVar[int]
    PAGE_MULTIPLE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKING_BYTES_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    LOAD_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_LAYERS_FIELD_NUMBER: _ClassVar[int]
    KERNEL_CHECK_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    GENERIC_PATH_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_ERROR_FIELD_NUMBER: _ClassVar[int]
    TOWER_FIELD_NUMBER: _ClassVar[int]
    TOWER_ERROR_FIELD_NUMBER: _ClassVar[int]
    layers: LayerRange
    backends: _containers.ScalarMap[int, str]
    page_multiple: int
    weight_bytes: int
    working_bytes: int
    kernels: str
    graphs: bool
    load_id: str
    model: ModelSpec
    model_layers: int
    kernel_check: KernelCheck
    ranks: _containers.RepeatedCompositeFieldContainer[RankMemory]
    generic_path: bool
    drafter: LoadReply
    drafter_error: str
    tower: TowerMemory
    tower_error: str
    def __init__(self, layers: _Optional[_Union[LayerRange, _Mapping]] = ..., backends: _Optional[_Mapping[int, str]] = ..., page_multiple: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., working_bytes: _Optional[int] = ..., kernels: _Optional[str] = ..., graphs: bool = ..., load_id: _Optional[str] = ..., model: _Optional[_Union[ModelSpec, _Mapping]] = ..., model_layers: _Optional[int] = ..., kernel_check: _Optional[_Union[KernelCheck, _Mapping]] = ..., ranks: _Optional[_Iterable[_Union[RankMemory, _Mapping]]] = ..., generic_path: bool = ..., drafter: _Optional[_Union[LoadReply, _Mapping]] = ..., drafter_error: _Optional[str] = ..., tower: _Optional[_Union[TowerMemory, _Mapping]] = ..., tower_error: _Optional[str] = ...) -> None: ...

class RankMemory(_message.Message):
    __slots__ = ("weight_bytes", "working_bytes")
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKING_BYTES_FIELD_NUMBER: _ClassVar[int]
    weight_bytes: int
    working_bytes: int
    def __init__(self, weight_bytes: _Optional[int] = ..., working_bytes: _Optional[int] = ...) -> None: ...

class KernelCheck(_message.Message):
    __slots__ = ("chosen", "rejections", "seconds")
    class ChosenEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    REJECTIONS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    chosen: _containers.ScalarMap[str, str]
    rejections: _containers.RepeatedScalarFieldContainer[str]
    seconds: float
    def __init__(self, chosen: _Optional[_Mapping[str, str]] = ..., rejections: _Optional[_Iterable[str]] = ..., seconds: _Optional[float] = ...) -> None: ...

class AllocateRequest(_message.Message):
    __slots__ = ("page_size", "pages", "load_id", "router_id")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    LOAD_ID_FIELD_NUMBER: _ClassVar[int]
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    load_id: str
    router_id: str
    def __init__(self, page_size: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ..., load_id: _Optional[str] = ..., router_id: _Optional[str] = ...) -> None: ...

class AllocateReply(_message.Message):
    __slots__ = ("fingerprint", "loaded")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    fingerprint: bytes
    loaded: LoadReply
    def __init__(self, fingerprint: _Optional[bytes] = ..., loaded: _Optional[_Union[LoadReply, _Mapping]] = ...) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ("epoch", "next_address", "load_id", "router_id", "timeout_seconds", "checksums_in", "checksums_out", "checksums_on_events")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NEXT_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    LOAD_ID_FIELD_NUMBER: _ClassVar[int]
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_IN_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_OUT_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_ON_EVENTS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    next_address: str
    load_id: str
    router_id: str
    timeout_seconds: float
    checksums_in: bool
    checksums_out: bool
    checksums_on_events: bool
    def __init__(self, epoch: _Optional[int] = ..., next_address: _Optional[str] = ..., load_id: _Optional[str] = ..., router_id: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., checksums_in: bool = ..., checksums_out: bool = ..., checksums_on_events: bool = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("ready", "result", "failure", "late_guesses", "checksum")
    READY_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    LATE_GUESSES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    ready: Ready
    result: Result
    failure: Failure
    late_guesses: LateGuesses
    checksum: int
    def __init__(self, ready: _Optional[_Union[Ready, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., late_guesses: _Optional[_Union[LateGuesses, _Mapping]] = ..., checksum: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("number", "cause")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    number: int
    cause: str
    def __init__(self, number: _Optional[int] = ..., cause: _Optional[str] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Frame(_message.Message):
    __slots__ = ("step", "data", "checksum")
    STEP_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    step: Step
    data: bytes
    checksum: int
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., data: _Optional[bytes] = ..., checksum: _Optional[int] = ...) -> None: ...

class ForwardReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("epoch", "numbers")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    numbers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, epoch: _Optional[int] = ..., numbers: _Optional[_Iterable[int]] = ...) -> None: ...

class CancelReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Step(_message.Message):
    __slots__ = ("epoch", "number", "token_ids", "starts", "lengths", "tables", "sampling", "activations", "timings", "cancelled", "guess_requests", "next_token_ids", "image_rows", "rotary_positions")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    GUESS_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_ROWS_FIELD_NUMBER: _ClassVar[int]
    ROTARY_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    number: int
    token_ids: bytes
    starts: bytes
    lengths: bytes
    tables: _containers.RepeatedCompositeFieldContainer[PageTable]
    sampling: Sampling
    activations: _containers.RepeatedCompositeFieldContainer[Tensor]
    timings: _containers.RepeatedCompositeFieldContainer[Timing]
    cancelled: bool
    guess_requests: _containers.RepeatedCompositeFieldContainer[GuessRequest]
    next_token_ids: bytes
    image_rows: _containers.RepeatedCompositeFieldContainer[ImageRows]
    rotary_positions: bytes
    def __init__(self, epoch: _Optional[int] = ..., number: _Optional[int] = ..., token_ids: _Optional[bytes] = ..., starts: _Optional[bytes] = ..., lengths: _Optional[bytes] = ..., tables: _Optional[_Iterable[_Union[PageTable, _Mapping]]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., activations: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., timings: _Optional[_Iterable[_Union[Timing, _Mapping]]] = ..., cancelled: bool = ..., guess_requests: _Optional[_Iterable[_Union[GuessRequest, _Mapping]]] = ..., next_token_ids: _Optional[bytes] = ..., image_rows: _Optional[_Iterable[_Union[ImageRows, _Mapping]]] = ..., rotary_positions: _Optional[bytes] = ...) -> None: ...

class ImageRows(_message.Message):
    __slots__ = ("image_id", "first_embedding", "first_row", "count")
    IMAGE_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    image_id: int
    first_embedding: int
    first_row: int
    count: int
    def __init__(self, image_id: _Optional[int] = ..., first_embedding: _Optional[int] = ..., first_row: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class GuessRequest(_message.Message):
    __slots__ = ("sequence", "stream", "pages", "end", "before_result", "after_result", "base_chance", "chance_per_probability", "previous_step", "is_ahead")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    BEFORE_RESULT_FIELD_NUMBER: _ClassVar[int]
    AFTER_RESULT_FIELD_NUMBER: _ClassVar[int]
    BASE_CHANCE_FIELD_NUMBER: _ClassVar[int]
    CHANCE_PER_PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_STEP_FIELD_NUMBER: _ClassVar[int]
    IS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    stream: int
    pages: bytes
    end: int
    before_result: GuessLimit
    after_result: GuessLimit
    base_chance: float
    chance_per_probability: float
    previous_step: int
    is_ahead: bool
    def __init__(self, sequence: _Optional[int] = ..., stream: _Optional[int] = ..., pages: _Optional[bytes] = ..., end: _Optional[int] = ..., before_result: _Optional[_Union[GuessLimit, _Mapping]] = ..., after_result: _Optional[_Union[GuessLimit, _Mapping]] = ..., base_chance: _Optional[float] = ..., chance_per_probability: _Optional[float] = ..., previous_step: _Optional[int] = ..., is_ahead: bool = ...) -> None: ...

class GuessLimit(_message.Message):
    __slots__ = ("length", "chance")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    CHANCE_FIELD_NUMBER: _ClassVar[int]
    length: int
    chance: float
    def __init__(self, length: _Optional[int] = ..., chance: _Optional[float] = ...) -> None: ...

class GuessChain(_message.Message):
    __slots__ = ("stream", "position", "token_ids", "probabilities")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    stream: int
    position: int
    token_ids: bytes
    probabilities: bytes
    def __init__(self, stream: _Optional[int] = ..., position: _Optional[int] = ..., token_ids: _Optional[bytes] = ..., probabilities: _Optional[bytes] = ...) -> None: ...

class LateGuesses(_message.Message):
    __slots__ = ("chains",)
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    chains: _containers.RepeatedCompositeFieldContainer[GuessChain]
    def __init__(self, chains: _Optional[_Iterable[_Union[GuessChain, _Mapping]]] = ...) -> None: ...

class DrafterReport(_message.Message):
    __slots__ = ("chains", "seconds", "pass_seconds", "error")
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PASS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    chains: _containers.RepeatedCompositeFieldContainer[GuessChain]
    seconds: float
    pass_seconds: _containers.RepeatedScalarFieldContainer[float]
    error: str
    def __init__(self, chains: _Optional[_Iterable[_Union[GuessChain, _Mapping]]] = ..., seconds: _Optional[float] = ..., pass_seconds: _Optional[_Iterable[float]] = ..., error: _Optional[str] = ...) -> None: ...

class PageTable(_message.Message):
    __slots__ = ("counts", "pages", "copies")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    counts: bytes
    pages: bytes
    copies: bytes
    def __init__(self, counts: _Optional[bytes] = ..., pages: _Optional[bytes] = ..., copies: _Optional[bytes] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("rows", "temperatures", "top_ps", "top_ks", "seeds", "top_logprobs", "adjustments", "scored_rows", "scored_ids", "scored_top_logprobs")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURES_FIELD_NUMBER: _ClassVar[int]
    TOP_PS_FIELD_NUMBER: _ClassVar[int]
    TOP_KS_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ADJUSTMENTS_FIELD_NUMBER: _ClassVar[int]
    SCORED_ROWS_FIELD_NUMBER: _ClassVar[int]
    SCORED_IDS_FIELD_NUMBER: _ClassVar[int]
    SCORED_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    rows: bytes
    temperatures: bytes
    top_ps: bytes
    top_ks: bytes
    seeds: bytes
    top_logprobs: int
    adjustments: _containers.RepeatedCompositeFieldContainer[Adjustment]
    scored_rows: bytes
    scored_ids: bytes
    scored_top_logprobs: int
    def __init__(self, rows: _Optional[bytes] = ..., temperatures: _Optional[bytes] = ..., top_ps: _Optional[bytes] = ..., top_ks: _Optional[bytes] = ..., seeds: _Optional[bytes] = ..., top_logprobs: _Optional[int] = ..., adjustments: _Optional[_Iterable[_Union[Adjustment, _Mapping]]] = ..., scored_rows: _Optional[bytes] = ..., scored_ids: _Optional[bytes] = ..., scored_top_logprobs: _Optional[int] = ...) -> None: ...

class Adjustment(_message.Message):
    __slots__ = ("draw", "repeated_ids", "repetition_penalty", "biased_ids", "biases", "allowed", "min_p", "repeated_bits")
    DRAW_FIELD_NUMBER: _ClassVar[int]
    REPEATED_IDS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    BIASED_IDS_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPEATED_BITS_FIELD_NUMBER: _ClassVar[int]
    draw: int
    repeated_ids: bytes
    repetition_penalty: float
    biased_ids: bytes
    biases: bytes
    allowed: bytes
    min_p: float
    repeated_bits: bytes
    def __init__(self, draw: _Optional[int] = ..., repeated_ids: _Optional[bytes] = ..., repetition_penalty: _Optional[float] = ..., biased_ids: _Optional[bytes] = ..., biases: _Optional[bytes] = ..., allowed: _Optional[bytes] = ..., min_p: _Optional[float] = ..., repeated_bits: _Optional[bytes] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("wait_seconds", "compute_seconds", "send_seconds", "received_at", "sent_bytes")
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SEND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_AT_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    wait_seconds: float
    compute_seconds: float
    send_seconds: float
    received_at: float
    sent_bytes: int
    def __init__(self, wait_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., send_seconds: _Optional[float] = ..., received_at: _Optional[float] = ..., sent_bytes: _Optional[int] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("epoch", "number", "token_ids", "logprobs", "top_token_ids", "top_logprobs", "timings", "scored_logprobs", "scored_ranks", "scored_top_token_ids", "scored_top_logprobs", "cancelled", "drafter")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    SCORED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SCORED_RANKS_FIELD_NUMBER: _ClassVar[int]
    SCORED_TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SCORED_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    number: int
    token_ids: bytes
    logprobs: bytes
    top_token_ids: bytes
    top_logprobs: bytes
    timings: _containers.RepeatedCompositeFieldContainer[Timing]
    scored_logprobs: bytes
    scored_ranks: bytes
    scored_top_token_ids: bytes
    scored_top_logprobs: bytes
    cancelled: bool
    drafter: DrafterReport
    def __init__(self, epoch: _Optional[int] = ..., number: _Optional[int] = ..., token_ids: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ..., top_token_ids: _Optional[bytes] = ..., top_logprobs: _Optional[bytes] = ..., timings: _Optional[_Iterable[_Union[Timing, _Mapping]]] = ..., scored_logprobs: _Optional[bytes] = ..., scored_ranks: _Optional[bytes] = ..., scored_top_token_ids: _Optional[bytes] = ..., scored_top_logprobs: _Optional[bytes] = ..., cancelled: bool = ..., drafter: _Optional[_Union[DrafterReport, _Mapping]] = ...) -> None: ...
