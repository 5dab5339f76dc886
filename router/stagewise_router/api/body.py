"""The base of every request body.

A field that would change the result and cannot be honoured is refused. Any other unknown field is kept, so that
`ignored_fields` can report it.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Final, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Discriminator, ValidationError, WrapValidator, model_validator

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.json_limits import JsonTally
from stagewise_router.api.prompt_checks import context_exceeded

Json = dict[str, Any]

_ERRORS_COMPARED = 4  # A union fails with one error for each of its types. Later errors are about other fields.
_MAX_PARAM_CHARACTERS = 200  # A key of `logit_bias` is the client's own text, of any length.
_MAX_FIELDS = 256  # Validating an object with many thousands would hold the GIL for long.
_VALUES_BEYOND_CONTEXT = 1 << 19  # A body has room for a whole context of token ids, and for this many more values.
_USERS_OWN_TYPES: Final = "function", "text", "image", "image_url", "file", "input_text", "input_image", "input_file"


def _keep_objects(value: object, validate: Callable[[object], object]) -> object:
    return value if isinstance(value, dict) else validate(value)


# Marks a field that may be any JSON object. pydantic would copy one, which holds the GIL if it has very many fields.
UNCOPIED: Final = WrapValidator(_keep_objects)


def check_embedded_json(texts: Iterable[str]) -> None:
    """Refuse the JSON texts that a body holds as strings, if together they have too many values to parse."""
    tally = JsonTally()
    for text in texts:
        tally.add(text.encode())
    if tally.commas > _VALUES_BEYOND_CONTEXT:
        raise ApiError(f"The JSON in the request's strings is over the limit of {_VALUES_BEYOND_CONTEXT} values.")


def json_object(text: str) -> Json | None:
    """Parse a JSON object that a body holds as a string, or return None if it is not one.

    It uses the same parser as the body itself, because `json.loads` lets lone surrogates and deep nesting through.
    Pass the text to `check_embedded_json` first.
    """
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


class Body(BaseModel):
    """A JSON object in a request. Types are not coerced, and null means absent."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    # The fields of other servers that would change the result, and that this one cannot honour.
    unsupported: ClassVar[frozenset[str]] = frozenset()
    # Client libraries send some fields by default. At these values they change nothing, so they count as absent.
    neutral_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sift_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"An object has {len(fields)} fields, over the limit of {_MAX_FIELDS}")
        neutral = cls.neutral_values
        given = {name: value for name, value in fields.items() if value not in (None, *neutral.get(name, ()))}
        if refused := cls.unsupported.intersection(given):
            raise ApiError(f"{min(refused)} is not supported. Leave it out.", param=min(refused))
        return given

    def ignored_fields(self) -> Iterator[str]:
        """Yield the name of each field that has no effect, at any depth, such as `tools.cache_control`."""
        yield from self.model_extra or ()
        for name, value in vars(self).items():
            for inner in value if isinstance(value, list) else [value]:
                if not isinstance(inner, Body):
                    break
                yield from (f"{name}.{field}" for field in inner.ignored_fields())

    @classmethod
    def parse(cls, body: bytes, max_model_len: int = 0) -> Self:
        """Parse and validate a request's body, or raise a 400 that says what is wrong with it."""
        body = as_utf8(body)
        _check_value_count(body, max_model_len)
        try:
            fields = pydantic_core.from_json(body, allow_inf_nan=False)
        except ValueError as error:
            if "recursion limit" in str(error):
                raise ApiError("The body nests more than 200 levels of JSON. Flatten it.") from error
            remedy = " Save it as UTF-8." if "invalid unicode" in str(error) else ""
            raise ApiError(f"The body is not valid JSON: {error}.{remedy}") from error
        if not isinstance(fields, dict):
            raise ApiError("The body must be a JSON object.")
        return cls.from_fields(fields)

    @classmethod
    def from_fields(cls, fields: Json) -> Self:
        """Validate a parsed object, or raise a 400 that says what is wrong with it."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _explain(error) from error


class Echoed(Body):
    """A part of a conversation. Clients send replies back with fields of their own, which are not worth a report."""

    def ignored_fields(self) -> Iterator[str]:
        """Yield nothing."""
        yield from ()


class LeftOut(Body):
    """A tool or a part of a conversation that only its makers' servers can use, such as a hosted web search."""

    type: str

    @model_validator(mode="after")
    def _refuse_the_users_own(self) -> Self:
        """Refuse what is plainly a message, a part of one or a function, in the form of another API or misspelt."""
        if self.type in _USERS_OWN_TYPES or "role" in (self.model_extra or ()):
            raise ValueError("this API has no such type here; see its specification for the right one")
        return self

    def ignored_fields(self) -> Iterator[str]:
        """Yield its type."""
        yield self.type


def by_type(usual: str, *others: str) -> Discriminator:
    """Return what picks an object's class by its `type`, which is `usual` if absent. Any unlisted type is "other"."""

    def tag_of(value: Any) -> str:
        kind = (value.get("type") if isinstance(value, dict) else getattr(value, "type", None)) or usual
        return str(kind) if kind in (usual, *others) else "other"

    return Discriminator(tag_of)


class ModelBody(Body):
    """A whole request, which may name the model that it is for."""

    model: str | None = None

    def own_name(self, chat_name: str) -> str:
        """Return this API's name for a field of a chat request."""
        return chat_name

    @model_validator(mode="before")
    @classmethod
    def _whole_numbers_as_integers(cls, fields: Any) -> Any:
        """Accept 16.0 where an integer is wanted, as JSON Schema does. Many programs keep every number as a float."""
        if not isinstance(fields, dict):
            return fields
        whole = {name: int(value) for name, value in fields.items() if isinstance(value, float) and value.is_integer()}
        return fields | whole if whole else fields


def as_utf8(body: bytes) -> bytes:
    """Return a body in plain UTF-8. Editors and shells on Windows add a byte-order mark, or write UTF-16."""
    encoding = json.detect_encoding(body)
    try:
        return body if encoding == "utf-8" else body.decode(encoding).encode()
    except UnicodeError as error:
        raise ApiError(f"The body is not valid JSON: {error}. Save it as UTF-8.") from error


def _check_value_count(body: bytes, max_model_len: int) -> None:
    tally = JsonTally()
    tally.add(body)
    limit = max_model_len + _VALUES_BEYOND_CONTEXT
    if tally.commas > limit:
        problem = f"The body is over the limit of {limit} values, such as token ids. Send fewer or shorter prompts."
        raise context_exceeded(max_model_len, problem)


def _explain(error: ValidationError) -> ApiError:
    """Describe one of a body's faults: the most deeply nested of the first few, which is the most specific."""
    faults = error.errors(include_input=False)[:_ERRORS_COMPARED]
    fault = max(faults, key=lambda each: len(each["loc"]))
    param = ".".join(map(str, fault["loc"]))[:_MAX_PARAM_CHARACTERS]
    message = fault["msg"].removeprefix("Value error, ")
    if param:
        return ApiError(f"{param}: {message}.", param=param)
    return ApiError(f"{message}.")
