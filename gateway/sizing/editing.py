"""Rewrites the few top-level fields that the gateway owns, and copies all others as they came."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from gateway.sizing.parsing import encode, is_true

# With these a client could steer vLLM's cache transfers. It reads them from `vllm_xargs` too.
TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
STRIPPED_FIELDS = frozenset({"priority", *TRANSFER_FIELDS})  # the first would jump vLLM's queue
# Salts that the gateway makes start with this, and a client's own never reaches vLLM with it.
_SALT_PREFIX = "weir:"

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def own_salt(tenant_salt: str | None, client_salt: Any) -> str | None:
    """The salt to send in place of the client's, or None to leave the body's as it is.

    A client can divide its tenant's cache further, but can neither leave it nor enter another's.
    """
    if not isinstance(client_salt, str):
        client_salt = ""
    if not tenant_salt and not client_salt.startswith(_SALT_PREFIX):
        return None
    return _SALT_PREFIX + hashlib.sha256(encode([tenant_salt or "", client_salt])).hexdigest()


class Members(NamedTuple):
    """A body taken apart once, so that any edit of it is one join. Values are JSON text."""

    editable: dict[str, bytes]
    options_with_usage: bytes | None
    others: bytes  # the inside of an object; it ends with the key of `largest`, if there is one
    largest: slice | None  # where the largest value lies in the original, to save a copy

    def join(self, raw: bytes, edits: Mapping[str, bytes | None]) -> bytes:
        """An edit of None removes its field."""
        pieces: list[bytes | memoryview] = [b"{"]
        for name, value in {**self.editable, **edits}.items():
            if value is not None:
                pieces += (b'"%s":' % name.encode(), value, b",")
        if self.others:
            pieces.append(self.others)
        elif len(pieces) > 1:
            pieces.pop()
        if self.largest:
            pieces.append(memoryview(raw)[self.largest])
        pieces.append(b"}")
        return b"".join(pieces)


def take_apart(raw: bytes, *, to_keep: bool = False) -> Members:
    """Keys are compared decoded and kept once, so no spelling or repeat of one slips through."""
    values = _values(raw)
    for name in STRIPPED_FIELDS:
        values.pop(name, None)
    editable: dict[str, bytes] = {
        name: bytes(values.pop(name))
        for name in ("model", "cache_salt", "stream_options", "stream_interval", "request_id")
        if name in values
    }
    largest = None
    if to_keep and values:
        name = max(values, key=lambda name: len(values[name]))
        start = raw.find(values[name])
        if start >= 0:
            largest = slice(start, start + len(values.pop(name)))
            values[name] = msgspec.Raw(b"")
    return Members(editable, _with_usage(editable.get("stream_options")), _inside(values), largest)


def _values(raw: bytes) -> dict[str, msgspec.Raw]:
    try:
        return _decode_members(raw)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {
            name: msgspec.Raw(json.dumps(value, separators=(",", ":")))
            for name, value in json.loads(raw).items()
        }


def _inside(values: dict[str, msgspec.Raw]) -> bytes:
    try:
        return msgspec.json.encode(values)[1:-1]
    except UnicodeEncodeError:  # a lone surrogate in a key
        return b",".join(encode(name) + b":" + bytes(value) for name, value in values.items())


def _with_usage(written: bytes | None) -> bytes | None:
    options = json.loads(written) if written else None
    if options is None:
        return b'{"include_usage":true}'
    if not isinstance(options, dict):
        return None  # the backend will refuse it
    # It does nothing without include_usage, and with it would put usage in every event.
    if is_true(options.get("continuous_usage_stats")):
        del options["continuous_usage_stats"]
    return json.dumps(options | {"include_usage": True}).encode()
