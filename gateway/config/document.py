"""From a file's bytes to plain dicts, lists and strings, with the line of each.

Every scalar stays a string, and the setting that takes it gives it a type. So a pool may be named
`no`, a key may be `0123`, and a quoted number is a number.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from gateway.config.problems import Report, Where

MAX_FILE_BYTES = 8 * 2**20
MAX_VALUES = 300_000  # with aliases expanded; a tenant takes about ten
MAX_DEPTH = 16  # the deepest setting is at 6

_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_NULLS = ("", "~", "null", "Null", "NULL")
_REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_]\w*)(?::?-([^}\n]*))?\}", re.ASCII)
# `${NAME}` is not valid YAML inside [...] or {...}, so each is parsed as a private-use marker.
_MARKER = re.compile("\U000f0000([0-9]+)\U000f0001")
_CURLY_QUOTED = re.compile("[“„‘].*[”“’]")


@dataclass(slots=True)
class Document:
    data: Any = None
    unset: list[tuple[Where, str]] = field(default_factory=list)  # variables with no value
    blank: list[Where] = field(default_factory=list)  # names with nothing after the colon


def decode(raw: bytes, report: Report) -> str:
    if len(raw) > MAX_FILE_BYTES:
        raise report.fatal(f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    try:
        return decode_text(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise report.fatal("this is not UTF-8 text; save the file as UTF-8", line) from None


def decode_text(raw: bytes) -> str:
    """Whatever an editor or a shell on any system wrote, with its line ends made `\\n`."""
    encoding = json.detect_encoding(raw)  # YAML tells its encodings apart just as JSON does
    return re.sub("\r+\n|\r", "\n", raw.decode(encoding))


def read_document(text: str, report: Report) -> Document:
    # Text copied from a web page brings non-breaking and zero-width spaces, or its code fence.
    text = re.sub(r"(?m)^```\w* *$", "", text)
    text = re.sub("[\ufeff\u200b]", "", text).replace("\u00a0", " ")
    if odd := re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\U000f0000\U000f0001]", text):
        line = text.count("\n", 0, odd.start()) + 1
        raise report.fatal(f"remove the control character U+{ord(odd[0]):04X}", line)
    try:
        return _Reader(text, report).read()
    except yaml.MarkedYAMLError as error:
        message, line = _describe_syntax_error(error, text.split("\n"))
        raise report.fatal(message, line) from None
    except yaml.YAMLError:
        raise report.fatal("not valid YAML: it holds a character that YAML forbids") from None


def _describe_syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[str, int]:
    """The parser's own message quotes the line, which may hold a key, so it is not used whole."""
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    opened = error.context_mark.line if error.context_mark else index
    context = error.context or ""
    if "\t" in lines[index][: len(lines[index]) - len(lines[index].lstrip())]:
        return "indent with spaces; YAML does not allow tabs", index + 1
    if re.search(r"[:\[,-]\s*(\*|\[[0-9a-fA-F:]*\]:\d)|//\[", lines[index]):
        return "not valid YAML: put quotes around a * or an IPv6 address", index + 1
    if "simple key" in context:
        return "not valid YAML: expected 'name: value', with a space after the colon", opened + 1
    if "quoted scalar" in context and "end of" in (error.problem or ""):
        return "not valid YAML: a quote on this line is never closed", opened + 1
    if "flow" in context and "node" not in context:
        return "not valid YAML: a [ or { on this line lacks a comma or its end", opened + 1
    return f"not valid YAML ({error.problem}); check the indentation and the colons", index + 1


class _Reader:
    """Builds values from parser events, which lets it bound depth and aliases as it goes."""

    def __init__(self, text: str, report: Report) -> None:
        self._report = report
        self._document = Document()
        self._references: list[re.Match[str]] = []
        self._events = yaml.parse(_REFERENCE.sub(self._mark, text), Loader=_LOADER)
        self._anchors: dict[str, list[yaml.Event]] = {}
        self._open_anchors: list[list[yaml.Event]] = []
        self._values = 0
        self._characters = 0
        self._last_blank_line: int | None = None

    def read(self) -> Document:
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent) or _is_null(event):
                continue
            if self._document.data is not None:
                raise self._report.fatal("a second YAML document starts here", _line(event))
            self._report.lines[()] = _line(event)
            self._document.data = self._value(event, self._events, ())
        if self._last_blank_line is not None:
            message = "the file ends at a setting with no value; was it cut off?"
            raise self._report.fatal(message, self._last_blank_line)
        return self._document

    def _mark(self, reference: re.Match[str]) -> str:
        self._references.append(reference)
        return f"\U000f0000{len(self._references) - 1}\U000f0001"

    def _next(self, events: Iterator[yaml.Event]) -> yaml.Event:
        event = next(events)
        if events is self._events:
            for recorded in self._open_anchors:
                recorded.append(event)
        return event

    def _value(self, event: yaml.Event, events: Iterator[yaml.Event], where: Where) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or self._characters > MAX_FILE_BYTES:
            raise self._report.fatal("the file expands to too many values", _line(event))
        if len(where) > MAX_DEPTH:
            raise self._report.fatal("values are nested too deeply", _line(event))
        if isinstance(event, yaml.AliasEvent):
            return self._replay(event, where)
        anchor = getattr(event, "anchor", None)
        if anchor is None or events is not self._events:
            return self._node(event, events, where)
        if anchor in self._anchors:
            raise self._report.fatal("an earlier & anchor has the same name", _line(event))
        self._open_anchors.append([event])
        value = self._node(event, events, where)
        self._anchors[anchor] = self._open_anchors.pop()
        return value

    def _replay(self, alias: yaml.AliasEvent, where: Where) -> Any:
        if alias.anchor not in self._anchors:
            message = "this * refers to no earlier & anchor; if it is text, put quotes around it"
            raise self._report.fatal(message, _line(alias))
        events = iter(self._anchors[alias.anchor])
        return self._value(next(events), events, where)

    def _node(self, event: yaml.Event, events: Iterator[yaml.Event], where: Where) -> Any:
        tag = getattr(event, "tag", None)
        if tag is not None and not re.fullmatch(r"tag:yaml\.org,2002:(?!binary)[a-z]+", tag):
            message = "YAML tags are not supported; if this ! is text, put quotes around it"
            raise self._report.fatal(message, _line(event))
        self._last_blank_line = None
        if isinstance(event, yaml.ScalarEvent):
            return self._scalar(event, where)
        if isinstance(event, yaml.SequenceStartEvent):
            return self._sequence(events, where)
        mapping = self._mapping(events, where)
        if getattr(event, "flow_style", False):
            self._last_blank_line = None  # it was closed by its brace
        return mapping

    def _scalar(self, event: yaml.ScalarEvent, where: Where) -> str | None:
        if _is_null(event):
            if not event.value:
                self._document.blank.append(where)
                self._last_blank_line = self._report.lines.get(where)
            return None
        if _CURLY_QUOTED.fullmatch(event.value):
            self._report.error(where, 'has curly quotes around it; use straight ones (")')
            self._report.discard(where)
            return None
        if "${" in event.value:
            self._report.error(where, "write ${NAME} or ${NAME:-default}, or $${ for a plain ${")
            self._report.discard(where)
            return None
        unset_before = len(self._document.unset)
        text = _MARKER.sub(lambda marker: self._expand(marker, where), event.value).strip()
        self._characters += len(text)
        return text if text and len(self._document.unset) == unset_before else None

    def _expand(self, marker: re.Match[str], where: Where) -> str:
        index = int(marker[1])
        if index >= len(self._references):  # only an escape sequence can forge one
            return ""
        name, default = self._references[index].groups()
        if name is None:
            return "${"
        value = os.environ.get(name, "").strip()
        if not value and default is None:
            self._document.unset.append((where, name))
        return value or default or ""

    def _sequence(self, events: Iterator[yaml.Event], where: Where) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := self._next(events), yaml.SequenceEndEvent):
            self._report.lines[(*where, len(items))] = _line(event)
            items.append(self._value(event, events, (*where, len(items))))
        return items

    def _mapping(self, events: Iterator[yaml.Event], where: Where) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := self._next(events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                message = "expected a name here; was a {{ template }} left unfilled?"
                raise self._report.fatal(message, _line(event))
            name = _MARKER.sub(lambda marker: self._expand(marker, where), event.value).strip()
            here = (*where, name)
            first_line = self._report.lines.get(here)
            self._report.lines[here] = _line(event)
            value = self._value(self._next(events), events, here)
            if name == "<<":
                merged = self._merge(value, event) | merged
                continue
            if name in own and (value is not None or own[name] is not None):
                self._report.error(here, f"appears twice; the first is on line {first_line}")
            own[name] = value
        return merged | own

    def _merge(self, value: Any, event: yaml.Event) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for mapping in value if isinstance(value, list) else [value]:
            if not isinstance(mapping, dict):
                raise self._report.fatal("<< takes a mapping, or a list of them", _line(event))
            merged = mapping | merged
        return merged


def _is_null(event: yaml.Event) -> bool:
    return isinstance(event, yaml.ScalarEvent) and not event.style and event.value in _NULLS


def _line(event: yaml.Event) -> int:
    return int(event.start_mark.line) + 1 if event.start_mark else 1
