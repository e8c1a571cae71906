"""How much a model's entries have been used. Nothing depends on these counts."""

from pydantic import NonNegativeFloat, NonNegativeInt

from graph_backend.cache.record import Record

COUNTS = ("hits", "misses", "seconds_saved")


class Usage(Record):
    """Its key is the digest of the model's label. Each of that model's entries keeps it."""

    folder = "usage"
    is_one_per_key = is_shared = True

    kind: str = "usage"
    hits: NonNegativeInt = 0
    misses: NonNegativeInt = 0
    seconds_saved: NonNegativeFloat = 0

    def plus(self, other: "Usage") -> "Usage":
        totals = {name: getattr(self, name) + getattr(other, name) for name in COUNTS}
        return self.model_copy(update=totals)
