"""Makes small random changes to valid input: to its bytes, to a JSON value in it, or to a field of its message."""

import contextlib
import copy
import json
import random
import re
import struct

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

MAX_INPUT_BYTES = 16 << 10  # There is room for an integer of more digits than Python converts, which is 4,300.
_EDGE_INTEGERS = [0, 1, -1, 2, 7, 255, 65535, 65536, 2**31 - 1, 2**31, -(2**31), 2**32 - 1, 2**32, 2**63, 2**64]
_EDGE_FLOATS = [0.0, -0.0, 0.5, 1.0, 4.0, -1.5, 1e-45, 3e38, float("inf"), float("-inf"), float("nan")]
# Beside plain punctuation: a byte-order mark, a no-break space, two digits that are not ASCII, and a long character.
_ODD_CHARACTERS = [*" \t\r\n\0\"'\\{}[]()<>,:;=.-+*%/_", *"\ufeff\xa0\u0663\xb2\U0001f98a"]
_ODD_NUMBERS = [*map(str, _EDGE_INTEGERS), "", "00", "1e999", "0.0000000001", "9" * 400, "9" * 5000]
_ODD_VALUES = [None, True, False, "", " ", "x", "1", "\ud800", "\0", [], {}, [None], [[]], {"": {}}, 10**400]
_BYTES_SHARE = 0.15  # How often structured input is changed as plain bytes, which mostly breaks its syntax.


def generator_for(data):
    """Return a random generator that depends on the input alone, so that a saved input repeats its failure."""
    return random.Random(data)


def cut(sequence, rng, longest):
    """Cut a sequence into pieces of 1 to `longest` items."""
    pieces = []
    start = 0
    while start < len(sequence):
        end = start + rng.randint(1, longest)
        pieces.append(sequence[start:end])
        start = end
    return pieces


def mutate_bytes(data, rng, words=()):
    """Flip a bit, drop, repeat or move a few bytes, change a number, or insert an odd character or one of `words`."""
    start = rng.randint(0, len(data))
    end = start + rng.choice([1, 1, 2, 4, 16, 64])
    before, span, after = data[:start], data[start:end], data[end:]
    insertion = rng.choice(words if words and rng.random() < 0.7 else _ODD_CHARACTERS).encode()
    numbers = list(re.finditer(rb"\d+", data))
    match rng.randrange(8):
        case 0 if span:
            data = before + bytes([span[0] ^ 1 << rng.randrange(8)]) + span[1:] + after
        case 1:
            data = before + after
        case 2:
            data = before + span * rng.choice([2, 2, 3, 40]) + after
        case 3:
            place = rng.randint(0, len(after))
            data = before + after[:place] + span + after[place:]
        case 4:
            data = before
        case 5 if numbers:
            number = rng.choice(numbers)
            data = data[: number.start()] + rng.choice(_ODD_NUMBERS).encode() + data[number.end() :]
        case 6:
            data = before + insertion + after
        case _:
            data = before + insertion + span + after
    return data[:MAX_INPUT_BYTES]


def mutate_json(data, rng, words=()):
    """Drop, rename, repeat or replace one value at any depth. `words` serve both as keys and as values."""
    try:
        root = [json.loads(data)]
        places = list(_places(root))
    except (ValueError, RecursionError):
        return mutate_bytes(data, rng, words)
    if rng.random() < _BYTES_SHARE:
        return mutate_bytes(data, rng, words)
    parent, key = rng.choice(places)
    other_parent, other_key = rng.choice(places)
    word = rng.choice(words or ["x"])
    odd_value = rng.choice(rng.choice([_ODD_VALUES, _EDGE_INTEGERS, _EDGE_FLOATS, [word]]))
    match rng.randrange(8):
        case 0 if parent is not root:
            del parent[key]
        case 1 if isinstance(parent, dict):
            parent[word] = rng.choice([parent[key], odd_value])
        case 1:
            parent.append(parent[key])
        case 2:
            parent[key] = copy.deepcopy(other_parent[other_key])
        case 3:
            parent[key] = rng.choice([[parent[key]], {word: parent[key]}, json.dumps(parent[key])])
        case 4 | 5 if isinstance(parent[key], str):
            text = parent[key].encode(errors="replace")
            parent[key] = mutate_bytes(text, rng, words).decode(errors="replace")
        case _:
            parent[key] = odd_value
    return json.dumps(root[0]).encode()[:MAX_INPUT_BYTES]


def _places(value):
    """Yield the container and the key or index of every value within `value`."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def mutate_message(kind, data, rng):
    """Change one field, at any depth, of a serialized protobuf message of this kind."""
    if rng.random() >= _BYTES_SHARE:
        with contextlib.suppress(DecodeError):
            message = kind.FromString(data)
            _mutate_field(*rng.choice(list(_fields(message))), rng)
            return message.SerializeToString()
    return mutate_bytes(data, rng)


def _fields(message):
    """Yield every field of a message and of the messages within it, each with the message that has it."""
    for field in message.DESCRIPTOR.fields:
        yield message, field
        if field.message_type:
            value = getattr(message, field.name)
            for inner in value if _is_repeated(value) else [value]:
                yield from _fields(inner)


def _is_repeated(value):
    return hasattr(value, "append")


def _mutate_field(message, field, rng):
    value = getattr(message, field.name)
    if _is_repeated(value) and value:
        index = rng.randrange(len(value))
        if rng.random() < 0.5:
            value.append(value[index])
        else:
            del value[index]
    elif _is_repeated(value) or field.message_type:
        message.ClearField(field.name)
    elif field.type == FieldDescriptor.TYPE_BYTES:
        setattr(message, field.name, _mutate_packed(value, rng))
    elif field.type == FieldDescriptor.TYPE_STRING:
        setattr(message, field.name, mutate_bytes(value.encode(), rng).decode(errors="replace"))
    elif isinstance(value, bool):
        setattr(message, field.name, not value)
    else:
        with contextlib.suppress(ValueError):  # The field's type cannot hold the number.
            setattr(message, field.name, rng.choice(_EDGE_FLOATS if isinstance(value, float) else _EDGE_INTEGERS))


def _mutate_packed(data, rng):
    """Replace, add or drop one entry of packed int32 or float32. Small steps find the bounds that are off by one."""
    start = 4 * rng.randrange(len(data) // 4 or 1)
    entry = data[start : start + 4]
    integer = rng.choice([int.from_bytes(entry, "little") + rng.choice([-1, 1, 1, 16]), rng.choice(_EDGE_INTEGERS)])
    changed = struct.pack("<I", integer % 2**32)
    replacements = [changed, changed, changed, struct.pack("<f", rng.choice(_EDGE_FLOATS)), entry * 2, entry[:-1], b""]
    return data[:start] + rng.choice(replacements) + data[start + 4 :]
