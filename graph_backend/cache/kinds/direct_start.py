"""What a full start has verified, so that later ones can load its graphs without the model."""

from pydantic import NonNegativeInt

from graph_backend.cache.record import Record


class DirectRecord(Record):
    """It needs the entries of those graphs, and uses their KV plan."""

    folder = "direct"
    noun = "record of a direct start"

    kind: str = "direct_start"
    host_bytes: NonNegativeInt = 0  # what converted weights take on a CPU
    why_not: str | None = None  # set where these graphs need a full start; it then has no files

    @property
    def travels(self) -> bool:
        return not self.why_not
