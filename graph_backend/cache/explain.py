"""Why a graph is not in the cache: the nearest entry, and the fields that differ."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from graph_backend.cache import harmless, old_formats
from graph_backend.cache.key import DIGEST_PATTERN
from graph_backend.cache.kinds.graph import GraphRecord
from graph_backend.cache.record import Entry

ABSENT = "absent"
_SHOWN = 6
_LONGEST_VALUE = 32
# A digest of all of a model's facts, which is news only where no named fact differs.
_SUMMARY = "structure"
_FOLLOWS = re.compile(
    r"inputs|kv_cache_|layers|rank|enforce_eager|speculation|num_speculative_tokens|vllm\.dtype"
    r"|vllm\.(scheduler|compilation|cache|parallel|lora|speculative|additional|model(?!\.hf_))\."
)
_DIGEST = re.compile(f"(?:hash:)?{DIGEST_PATTERN}")


@dataclass(frozen=True)
class Difference:
    field: str
    old: str
    new: str
    follows: bool = False  # from another difference, and so is shown only on request

    def __post_init__(self) -> None:
        for side in ("old", "new"):
            object.__setattr__(self, side, shown(self.field, getattr(self, side)))

    def __str__(self) -> str:
        kind, _, name = self.field.partition(":")
        if kind == "source":
            return f"source of {name.rpartition('.')[2]}.py changed ({name})"
        what = self.field
        if kind in ("file", "package"):
            what = name if kind == "file" else f"the package {name}"
            if ABSENT in (self.old, self.new):
                return f"{what} is {'new' if self.old == ABSENT else 'gone'}"
        elif kind == "program":
            what = {"CC": "the C++ compiler", "CXX": "the C++ compiler"}.get(name, name)
            # Each value is a version and a digest.
            old, new = (value.partition(" ")[0] for value in (self.old, self.new))
            return f"{what} changed" if old == new else f"{what} {old} -> {new}"
        elif kind == "env":
            what = f"variable {name}"
        elif kind in ("global", "value"):
            what = re.sub(r"global:|[<>]", "", name).replace(":", ".")
        values = self.old, self.new
        if what.startswith("--"):
            values = _flag_value(self.old), _flag_value(self.new)
        if any(map(_DIGEST.fullmatch, values)) or max(map(len, values)) > _LONGEST_VALUE:
            return f"{what} changed"
        return f"{what} {' -> '.join(value.removeprefix('choice ') for value in values)}"


@dataclass(frozen=True)
class Explanation:
    nearest: Entry | None
    differences: list[Difference]

    @property
    def reason(self) -> str:
        """It names no entry, so it is equal for batch sizes that miss for the same reason."""
        if self.nearest is None:
            return "the cache has no entry to compare with"
        if not self.differences:
            is_traced = isinstance(self.nearest, GraphRecord) and self.nearest.traced_graph
            return "the traced graph changed" if is_traced else "its files cannot be used"
        return reason_of(self.differences)

    def report(self) -> dict[str, object]:
        return {
            "nearest": self.nearest and self.nearest.id,
            "differences": [vars(each) | {"text": str(each)} for each in self.differences],
            "reason": self.reason,
            "summary": str(self),
        }

    def __str__(self) -> str:
        if self.nearest is None:
            return self.reason
        model = harmless.label(self.nearest.model)
        return f"against entry {self.nearest.id[:12]} ({model}): {self.reason}"


def shown(field: str, value: str) -> str:
    """Returns a stored value as people may see it. A record's writer may have been careless."""
    if _DIGEST.fullmatch(value):
        return value
    is_pin = field == "extra_key" and value not in ("None", ABSENT)
    return harmless.hashed(value) if is_pin else harmless.value(value, field)


def flags(settings: Mapping[str, str]) -> str:
    """Returns an entry's settings as a command line has them."""
    words = []
    for name, stored in settings.items():
        flag = name if name.startswith("--") else f"--{name.replace('_', '-')}"
        value = _flag_value(shown(name, stored))
        if value != "auto":
            words += [flag] if value == "true" else [flag, _DIGEST.sub("(hashed)", value)]
    return " ".join(words)


def _flag_value(value: str) -> str:
    return "default" if value == ABSENT else value.removeprefix("choice ").strip('"')


def reason_of(found: Iterable[Difference]) -> str:
    causes = [str(each) for each in found if not each.follows]
    rest = [f"and {len(causes) - _SHOWN} more"] if len(causes) > _SHOWN else []
    return "; ".join(causes[:_SHOWN] + rest)


def batch_sizes_text(sizes: Sequence[int], kind: str = "prefill_graph") -> str:
    """0 stands for a dynamic graph, of this `kind`."""
    fixed = [str(size) for size in sizes if size]
    parts = [f"batch size{'s' * (len(fixed) > 1)} {', '.join(fixed)}"] if fixed else []
    if 0 in sizes:
        parts.append("prefill" if kind == "prefill_graph" else "dynamic sizes")
    return " and ".join(parts)


def explain(
    ingredients: Mapping[str, str],
    settings: Mapping[str, str],
    entries: Iterable[Entry],
    changed_reads: Callable[[Mapping[str, str]], Mapping[str, str]] = lambda reads: {},
) -> Explanation:
    def distance(entry: Entry) -> tuple[int, int, bool]:
        fields = [each.field for each in differences(entry.ingredients, ingredients)]
        # Many settings shape the same few ingredients, so only their own count tells them apart.
        changed = sum(entry.settings.get(name) != value for name, value in settings.items())
        return len(fields), changed, "batch_size" in fields

    nearest = min(entries, key=distance, default=None)
    if nearest is None:
        return Explanation(None, [])
    found = differences(nearest.ingredients, ingredients)
    if nearest.settings and any(_follows_from_settings(each.field) for each in found):
        changed = differences(nearest.settings, settings)
        if changed:
            found = changed + [replace(d, follows=_follows_from_settings(d.field)) for d in found]
    reads = nearest.reads
    if old_formats.has_clear_text(
        nearest.ingredients
    ):  # then so have the paths that its trace read
        reads = {name: value for name, value in reads.items() if not name.startswith("value:")}
    for name, now in sorted(changed_reads(reads).items(), key=_sources_first):
        if shown(name, reads[name]) != shown(name, now):
            found.append(Difference(name, reads[name], now))
    if any(each.field == "ascend_graph" for each in found):
        # Another release describes the same model in other words.
        found = [replace(d, follows=d.follows or _is_our_wording(d.field)) for d in found]
    if len(found) > 1:  # the nearest entry merely happens to be of another size
        found = [replace(d, follows=True) if d.field == "batch_size" else d for d in found]
    return Explanation(nearest, found)


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[Difference]:
    old = old_formats.comparable(old, new)
    names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    if _SUMMARY in names and any(name.startswith("model") for name in names):
        names.remove(_SUMMARY)
    return [
        Difference(name, old.get(name, ABSENT), new.get(name, ABSENT))
        for name in sorted(names, key=lambda name: (name.count("."), name))
    ]


def _follows_from_settings(field: str) -> bool:
    """Shapes and dtypes do. The checkpoint's own configuration does not."""
    if field.startswith("model"):
        return ".config." not in field or field.endswith(".dtype")
    return _FOLLOWS.match(field) is not None


def _is_our_wording(field: str) -> bool:
    return field.startswith(("model", "<", "global:", "value:", _SUMMARY))


def _sources_first(read: tuple[str, str]) -> tuple[bool, str]:
    return not read[0].startswith("source:"), read[0]
