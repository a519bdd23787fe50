"""Changes to an input that know about lines, numbers and JSON, which random bytes seldom find."""

import json
import re

NUMBERS = [
    *(b"0", b"-0", b"-1", b"1", b"2", b"0.5", b"1e-320", b"1e30", b"1e308", b"-1e308", b"1e999"),
    *(b"2147483647", b"4294967296", b"9007199254740993", b"9" * 20, b"9" * 400, b"NaN"),
]
JSON_VALUES = [
    *(b"null", b"true", b"false", b'""', b'"x"', b'"7"', b"[]", b"{}", b"[[]]", b"[1,2]"),
    *(b'["a","b"]', b'"\\ud800"', b'"\\u0000"', b'"\\"},\\n"', b'{"\\udc00":1}', b"[" * 250),
    *NUMBERS,
]
_NUMBER = re.compile(rb"-?\d+(?:\.\d+)?")
_WORD = re.compile(rb"\w+")
_KEY = re.compile(rb'"\w+": ?')
_LINE = re.compile(rb"[^\n]*\n+")
_ANYWHERE = re.compile(rb"")


def mutate(data, rng, words):
    """Replace one piece of `data`. `words` are the format's own."""
    word = rng.choice(words)
    match rng.randrange(8):
        case 0:
            return _replace(_NUMBER, data, rng, lambda _: rng.choice(NUMBERS))
        case 1:
            return _replace(_WORD, data, rng, lambda _: word)
        case 2:
            return _replace(_ANYWHERE, data, rng, lambda _: word)
        case 3:
            return _replace(_LINE, data, rng, lambda line: line * rng.choice([0, 2]))
        case 4:
            member = b'"%b":%b,' % (word, rng.choice(JSON_VALUES))
            return _replace(_KEY, data, rng, lambda key: member + key)
        case 5:
            return _replace_json_value(data, rng)
        case 6:
            at = rng.randint(0, len(data))
            return data[:at] + rng.randbytes(rng.randrange(2)) + data[at + rng.randrange(4) :]
        case _:
            return data[: rng.randint(0, len(data))]


def stretch(data, rng, sizes):
    """The input at each of these sizes, reached by repeating the same short piece of it."""
    at = rng.randrange(len(data))
    piece = data[at : at + rng.choice([1, 1, 2, 5, 30, 200])]
    tail = rng.choice([b"", b"x"]) + data[at:]  # a pattern backtracks only if it then fails
    return [data[:at] + piece * (size // len(piece)) + tail for size in sizes]


def _replace(pattern, data, rng, change):
    found = pattern.search(data, rng.randint(0, len(data))) or pattern.search(data)
    return data[: found.start()] + change(found[0]) + data[found.end() :] if found else data


def _replace_json_value(data, rng):
    key = _KEY.search(data, rng.randint(0, len(data)))
    if key is None:
        return data
    try:
        _, end = json.JSONDecoder().raw_decode(data.decode("latin-1"), key.end())
    except (ValueError, RecursionError):
        return data
    return data[: key.end()] + rng.choice(JSON_VALUES) + data[end:]
