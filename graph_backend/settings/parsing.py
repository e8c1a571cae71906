"""Parses values as people type them. `name` is the setting, as an error should spell it."""

import ast
import difflib
import json
import math
import operator
import os
import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from graph_backend._errors import SettingError, without_credentials

MAX_BUCKETS = 512

_SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_QUANTITY = re.compile(r"([0-9]{1,24}(?:\.[0-9]{0,24})?|\.[0-9]{1,24})\s*([a-zA-Z]*)")
# One slash will do, since `Path` makes one of two.
_URL = re.compile(r"\s*(?:file:|[a-z][a-z0-9+.-]+(?:::[a-z0-9]+)*:/)", re.IGNORECASE)
_FILE_URL = re.compile(r"\s*file:(?://(?:localhost)?|(?!//))(/[^?#]*)", re.IGNORECASE)
_LISTED_PATH = re.compile(r"\s*(?:file:/[^,:]*|[\w+.-]+(?:::\w+)*://.*|[^,:]+)", re.I | re.DOTALL)
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("float32", "float", "fp32"), "float32"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "half", "fp16"), "float16"),
}


def _refuse(name: str, value: object, wanted: str) -> SettingError:
    return SettingError(f"{name} is {repr(value)[:200]}; it must be {wanted}")


def switch(name: str, value: object) -> bool:
    meaning = _SWITCHES.get(str(value).strip().lower())
    if meaning is None:
        raise _refuse(name, value, "true or false")
    return meaning


def integer(name: str, value: Any, minimum: int = 1) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = minimum - 1
    if number < minimum or isinstance(value, bool):
        raise _refuse(name, value, f"a whole number of at least {minimum}")
    return number


def _real(value: Any) -> float:
    """Returns NaN, which lies in no range, for anything that is not a number."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def number(name: str, value: object) -> float:
    if not 0 <= (result := _real(value)) < math.inf:
        raise _refuse(name, value, "a number of at least 0")
    return result


def positive(name: str, value: object) -> float:
    if not 0 < (result := _real(value)) < math.inf:
        raise _refuse(name, value, "a number above 0")
    return result


def fraction(name: str, value: object) -> float:
    if not 0 < (result := _real(value)) <= 1:
        raise _refuse(name, value, "a number above 0 and at most 1")
    return result


def text(name: str, value: object) -> str:
    if not (isinstance(value, str) and value):
        raise _refuse(name, value, "a text that is not empty")
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    text = str(value).strip().lower()
    if text not in choices:
        raise _refuse(name, value, f"one of {', '.join(choices)}")
    return text


def size(name: str, value: object) -> int:
    """Returns bytes. `GB` and `g` are decimal; `GiB` and `G` are binary, as in vLLM."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if match := _QUANTITY.fullmatch(str(value).strip()):
        amount, unit = Decimal(match[1]), match[2]
        if unit.lower() in ("", "b") and amount == int(amount):
            return int(amount)
        if re.fullmatch("[kmgt]i?b?", unit.lower()):
            binary = "i" in unit.lower() or unit in ("K", "M", "G", "T")
            return int(amount * (1024 if binary else 1000) ** ("kmgt".index(unit[0].lower()) + 1))
    raise _refuse(name, value, "a size such as 500MB, 10GB or 1.5GiB")


def age(name: str, value: object) -> float:
    """Returns seconds. A unit is required, since a bare 30 could mean seconds or days."""
    match = _QUANTITY.fullmatch(str(value).strip())
    if not match or match[2].lower() not in _SECONDS:
        raise _refuse(name, value, "an age such as 45m, 12h or 30d")
    return float(match[1]) * _SECONDS[match[2].lower()]


def batch_sizes(name: str, value: object) -> tuple[int, ...]:
    """Returns the sizes sorted, and each once."""
    if isinstance(value, str):
        items: Iterable[object] = value.strip().strip("[]()").replace(",", " ").split()
    else:
        items = value if isinstance(value, Iterable) else [value]
    sizes: set[int] = set()
    for item in items:
        sizes.add(integer(f"a size in {name}", item))
        if len(sizes) > MAX_BUCKETS:
            raise SettingError(f"{name} has more than {MAX_BUCKETS} sizes; list fewer")
    if not sizes:
        raise _refuse(name, value, "a list of batch sizes such as 1,2,4")
    return tuple(sorted(sizes))


def mapping(name: str, value: object) -> dict[str, Any]:
    """Takes a dict, or one written as JSON or as Python."""
    parsed = value
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            try:
                parsed = parse(value.strip())
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(parsed, Mapping) or not all(isinstance(key, str) for key in parsed):
        raise _refuse(name, value, 'a JSON object such as {"enable_graph_mode": true}')
    return dict(parsed)


def path(name: str, value: object) -> Path:
    """Takes a path, or a `file:` URL of this machine."""
    given = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if found := _FILE_URL.fullmatch(given):
        given = unquote(found[1], errors="surrogateescape")
    elif _URL.match(given):
        raise SettingError(
            f"{name} is the URL {without_credentials(given)}; it must be a path on this machine. "
            "A remote is for GRAPH_CACHE_REMOTE, `push` and `pull`"
        )
    if not given or "\0" in given:
        raise _refuse(name, value, "a path")
    return Path(os.path.expanduser(given))


def paths(name: str, value: str) -> tuple[Path, ...]:
    """Splits a list of paths at colons and commas, but not at the colon of a URL."""
    listed = (each.strip() for each in _LISTED_PATH.findall(value))
    return tuple(path(name, each).absolute() for each in listed if each)


def remote(name: str, value: str) -> str:
    """Returns an fsspec URL as it is, or a folder's absolute path."""
    value = value.strip()
    if "://" in value and not value.lower().startswith("file:"):
        return value
    if _URL.match(value) and not _FILE_URL.fullmatch(value):
        raise _refuse(name, without_credentials(value), "a folder, or a URL such as s3://bucket/x")
    return str(path(name, value).absolute())


def dtype(name: str, value: object) -> str:
    return _DTYPES[choice(name, str(value).removeprefix("torch."), _DTYPES)]


def device(name: str, value: object) -> str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|npu(:[0-9]{1,3})?", text):
        raise _refuse(name, value, "auto, cpu, npu or npu:<index>")
    return text


def length(name: str, value: object) -> int:
    return token_count(name, value, minimum=2)


def token_count(name: str, value: object, minimum: int = 1) -> int:
    """Takes vLLM's spelling too: 8k is 8000 and 8K is 8192."""
    is_short = isinstance(value, str) and re.fullmatch(r"[0-9.]+[kKmM]", value.strip())
    return integer(name, size(name, value) if is_short else value, minimum)


def model(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise _refuse(name, value, "a hub name or a folder")
    return str(value)


def nearest(word: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), names, n=1, cutoff=cutoff)), None)


def refuse_unknown(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for word in given:
        if word not in known:
            near = nearest(word, known)
            fix = f"did you mean {near!r}?" if near else f"use one of {', '.join(known)}"
            raise SettingError(f"unknown {what} {word!r}; {fix}")
