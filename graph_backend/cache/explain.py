"""Why a graph is not in the cache: the nearest entry, and the fields that differ."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from graph_backend._errors import CacheError
from graph_backend.cache.layout import Layout
from graph_backend.cache.manifest import Manifest

ABSENT = "absent"
_SHOWN = 6
# A digest of all of a model's facts, which is news only where no named fact differs.
_SUMMARY = "structure"


@dataclass(frozen=True)
class Difference:
    field: str
    old: str
    new: str

    def __str__(self) -> str:
        kind, _, name = self.field.partition(":")
        if kind == "source":
            return f"source of {name.rpartition('.')[2]}.py changed ({name})"
        what = {"env": f"variable {name}", "global": name.replace(":", ".")}.get(kind, self.field)
        if any(len(value) == 32 and value.isalnum() for value in (self.old, self.new)):
            return f"{what} changed"
        return f"{what} {self.old} -> {self.new}"


@dataclass(frozen=True)
class Explanation:
    nearest: Manifest | None
    differences: list[Difference]

    def report(self) -> dict[str, object]:
        return {
            "nearest": self.nearest and self.nearest.id,
            "differences": [vars(each) | {"text": str(each)} for each in self.differences],
            "summary": str(self),
        }

    def __str__(self) -> str:
        if self.nearest is None:
            return "the cache has no entry to compare with"
        if not self.differences:
            return f"entry {self.nearest.id[:12]} matches, but its files cannot be used"
        more = len(self.differences) - _SHOWN
        listed = "; ".join(map(str, self.differences[:_SHOWN]))
        rest = f"; and {more} more" if more > 0 else ""
        return f"against entry {self.nearest.id[:12]} ({self.nearest.model}): {listed}{rest}"


def candidates(layouts: Iterable[Layout], limit: int | None = None) -> list[Manifest]:
    """The most recently used first."""
    found = []
    for layout in layouts:
        with contextlib.suppress(OSError):
            for path in layout.files("entries"):
                with contextlib.suppress(OSError):
                    found.append((path.stat().st_mtime, path, layout))
    manifests = []
    for _, path, layout in sorted(found, key=lambda each: -each[0])[:limit]:
        with contextlib.suppress(OSError, CacheError):
            manifests.append(layout.read_manifest(path))
    return manifests


def explain(
    ingredients: Mapping[str, str],
    manifests: Iterable[Manifest],
    changed_reads: Callable[[Mapping[str, str]], Mapping[str, str]],
) -> Explanation:
    def differing(manifest: Manifest) -> list[Difference]:
        old = manifest.ingredients
        names = [name for name in {**old, **ingredients} if old.get(name) != ingredients.get(name)]
        return [
            Difference(name, old.get(name, ABSENT), ingredients.get(name, ABSENT))
            for name in sorted(names, key=lambda name: (name[0] == "<", name.count("."), name))
            if name != _SUMMARY or not any(other.startswith(("model", "<")) for other in names)
        ]

    def distance(manifest: Manifest) -> tuple[int, bool]:
        fields = [difference.field for difference in differing(manifest)]
        return len(fields), "batch_size" in fields

    nearest = min(manifests, key=distance, default=None)
    if nearest is None:
        return Explanation(None, [])
    reads = [
        Difference(name, nearest.reads[name], now)
        for name, now in sorted(changed_reads(nearest.reads).items(), reverse=True)
    ]
    return Explanation(nearest, [*differing(nearest), *reads])
