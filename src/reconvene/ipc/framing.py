"""Typed messages between two of reconvene's processes, and the one framing that carries them.

A message is a dataclass or a msgspec struct. Its frame is an eight-byte length, which carries any file
descriptors, and then JSON with the class's name and its fields. The receiver says which classes it expects,
and the fields are checked against their annotations.

msgspec would do this, but the fork server may import only the standard library, and msgspec refuses the
paths and environment variables that are not UTF-8.
"""

import base64
import contextlib
import dataclasses
import enum
import functools
import json
import os
import socket
import struct
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

MAX_DESCRIPTORS = 8
HEADER = struct.Struct("!Q")  # The arguments of `horovod.run` travel in one frame, and may exceed 4 GiB.


def send(connection: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    """Sends one message, and with it copies of these file descriptors."""
    data = frame(message)
    sent = socket.send_fds(connection, [data], descriptors) if descriptors else 0
    if sent < len(data):
        connection.sendall(data[sent:])


def receive(connection: socket.socket, expected: type[T] | types.UnionType) -> tuple[T, list[int]]:
    """Waits for one message of the expected class or union, and returns it with its file descriptors.

    Raises EOFError once the other end is gone, and ValueError for any other message.
    """
    with contextlib.ExitStack() as on_error:
        try:
            start, descriptors, _, _ = socket.recv_fds(connection, HEADER.size, MAX_DESCRIPTORS)
            for descriptor in descriptors:
                on_error.callback(os.close, descriptor)
                os.set_inheritable(descriptor, False)
            (size,) = HEADER.unpack(start + _read(connection, HEADER.size - len(start)))
            message = decode(_read(connection, size), expected)
        except ConnectionError:
            raise EOFError from None
        on_error.pop_all()
    return message, descriptors


def frame(message: object) -> bytes:
    """Returns a message with its length before it."""
    body = encode(message)
    return HEADER.pack(len(body)) + body


def encode(message: object) -> bytes:
    """Returns a message as one line of ASCII. Raises TypeError for a field that has no form in JSON."""
    return json.dumps([type(message).__name__, message], default=_to_json).encode()


def decode(body: bytes, expected: type[T] | types.UnionType) -> T:
    """Returns the message that `encode` has made. Raises ValueError unless it is of an expected class."""
    kinds: tuple[Any, ...] = typing.get_args(expected) or (expected,)
    classes = {each.__name__: each for each in kinds}
    try:
        name, fields = json.loads(body)
        message: T = _from_json(fields, classes[name])
    except (AttributeError, KeyError, RecursionError, TypeError) as error:
        raise ValueError(f"expected a message of {expected}: {error!r}") from None
    return message


def read_annotations(*kinds: type | types.UnionType) -> None:
    """Does now what the first message of each of these classes would spend most of its time on."""
    for kind in kinds:
        read_annotations(*typing.get_args(kind))
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            read_annotations(*_field_types(kind).values())


_field_types: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _to_json(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if not (dataclasses.is_dataclass(value) or hasattr(value, "__struct_fields__")):
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    return {name: getattr(value, name) for name in _field_types(type(value))}


def _from_json(value: Any, kind: Any) -> Any:
    """Rebuilds a value from its annotation. A union may only add None to one type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _from_json(value, arguments[0])
    if origin in (dict, Mapping):
        return {arguments[0](key): _from_json(item, arguments[1]) for key, item in value.items()}
    if origin and not isinstance(value, list):
        raise TypeError(f"expected a list, and not a {type(value).__name__}")
    if origin is tuple and arguments[-1] is not ...:
        return tuple(_from_json(item, its_kind) for item, its_kind in zip(value, arguments, strict=True))
    if origin:
        return origin(_from_json(item, arguments[0]) for item in value)
    if kind in (bool, int, float, str):
        if not isinstance(value, int | float if kind is float else kind):
            raise TypeError(f"expected a {kind.__name__}, and not a {type(value).__name__}")
        return value
    if kind is bytes:
        return base64.b64decode(value, validate=True)
    if issubclass(kind, enum.Enum):
        return kind(value)
    return kind(**{name: _from_json(item, _field_types(kind)[name]) for name, item in value.items()})


def _read(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (chunk := connection.recv(size - len(data))):
            raise EOFError
        data += chunk
    return bytes(data)
