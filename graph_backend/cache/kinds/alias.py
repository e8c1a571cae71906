"""Another model that an entry has served, such as a fine-tune of the one that it was built for."""

from collections.abc import Iterable

from graph_backend.cache.key import digest_json
from graph_backend.cache.record import Entry, Record


class Alias(Record):
    """It has the entry's key, and dies with the entry. With it, `--model` finds the entry."""

    folder = "aliases"

    kind: str = "alias"

    @classmethod
    def of(cls, entry: Entry, model: str) -> "Alias":
        named = cls(key=entry.key, id=entry.id, model=model, needs={entry.id: entry.key})
        return named.model_copy(update={"id": digest_json([entry.id, named.model])})


def models_by_entry(records: Iterable[Record]) -> dict[str, list[str]]:
    """Returns the models that each entry has served, by its id. Its own comes first."""
    records = list(records)
    found = {record.id: [record.model] for record in records if isinstance(record, Entry)}
    for alias in (record for record in records if isinstance(record, Alias)):
        for entry in alias.needs.keys() & found.keys():
            found[entry].append(alias.model)
    return found
