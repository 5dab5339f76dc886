from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Journal(_message.Message):
    __slots__ = ("secret", "created", "seeds", "vocabulary", "stored_items", "batch_sizes", "batch_milliseconds", "choices", "token_ids", "logprobs", "finish_reasons", "alternative_counts", "alternative_ids", "alternative_logprobs")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    STORED_ITEMS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZES_FIELD_NUMBER: _ClassVar[int]
    BATCH_MILLISECONDS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASONS_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVE_IDS_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVE_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    secret: bytes
    created: int
    seeds: _containers.RepeatedScalarFieldContainer[int]
    vocabulary: bytes
    stored_items: bytes
    batch_sizes: _containers.RepeatedScalarFieldContainer[int]
    batch_milliseconds: _containers.RepeatedScalarFieldContainer[int]
    choices: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    finish_reasons: _containers.RepeatedScalarFieldContainer[int]
    alternative_counts: _containers.RepeatedScalarFieldContainer[int]
    alternative_ids: _containers.RepeatedScalarFieldContainer[int]
    alternative_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, secret: _Optional[bytes] = ..., created: _Optional[int] = ..., seeds: _Optional[_Iterable[int]] = ..., vocabulary: _Optional[bytes] = ..., stored_items: _Optional[bytes] = ..., batch_sizes: _Optional[_Iterable[int]] = ..., batch_milliseconds: _Optional[_Iterable[int]] = ..., choices: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., finish_reasons: _Optional[_Iterable[int]] = ..., alternative_counts: _Optional[_Iterable[int]] = ..., alternative_ids: _Optional[_Iterable[int]] = ..., alternative_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...
