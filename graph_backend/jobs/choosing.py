"""Which cache a job gets, and which of its folders."""

from collections.abc import Mapping

from graph_backend._errors import CacheError
from graph_backend.cache.layered import Cache
from graph_backend.folders.kernels import kept_by_run
from graph_backend.folders.table import KERNELS, KernelSpec
from graph_backend.settings import cache_root, from_variable


def cache(cache_dir: str | None) -> Cache:
    """Raises where a cache can neither give nor take anything, since the job's own folders can."""
    for name in ("max_cache_size", "remote_timeout"):  # now, and not once the job depends on us
        from_variable(name)
    root = cache_root(cache_dir)
    found = Cache.at(root)
    if found.is_writable:
        try:
            with found.folder.lock():  # which also marks the folder as a cache
                found.folder.try_writing()
        except OSError as error:
            if not (found.has_remote or len(found.local) > 1 or found.folder.is_cache()):
                raise CacheError(f"cannot write to {root} ({error.strerror})") from error
    return found


def folders(environment: Mapping[str, str]) -> tuple[list[KernelSpec], dict[str, str]]:
    """Returns the folders to keep. For each other one, it also names the user's variable."""
    specs, left_alone, kept = [], {}, kept_by_run(environment)
    for spec in (each for each in KERNELS if each.kind not in kept):
        names = (spec.variable, *spec.chosen_by)
        if variable := next((n for n in names if environment.get(n, "").strip(" 0")), None):
            left_alone[spec.kind] = variable
        else:
            specs.append(spec)
    return specs, left_alone
