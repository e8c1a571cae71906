"""The line at a job's start, and the one for each publication."""

from collections.abc import Mapping, Sequence

from graph_backend._log import logger
from graph_backend.folders.kernels import KernelFolder, KernelFolders, Published


class Report:
    """Explaining a miss reads much of the cache, and most jobs leave some folders unused.

    So where anything was restored, a folder's miss is explained only once the job compiles into it.
    """

    def __init__(self, folders: KernelFolders) -> None:
        self._folders = folders
        self._unexplained: dict[str, KernelFolder] = {}

    def start(self, seconds: float, left_alone: Mapping[str, str]) -> None:
        folders = self._folders.folders
        restored = {kind: len(each.restored) for kind, each in folders.items() if each.restored}
        self._unexplained = {kind: each for kind, each in folders.items() if not each.restored}
        if restored:
            parts = [f"restored {_counted(restored)} in {seconds:.1f} s"]
        else:
            none = ["the cache has no kernels yet"] * bool(folders)
            parts = ["restored nothing", *(self._misses(list(folders)) or none)]
        if variables := " and ".join(dict.fromkeys(left_alone.values())):
            parts.append(f"not keeping {', '.join(left_alone)}, since you have set {variables}")
        logger.info("%s", "; ".join(parts))

    def published(self, published: Sequence[Published]) -> None:
        built = {each.kind: each.kernels for each in published if each.kernels}
        pushed = {each.kind: each.pushed for each in published if each.pushed}
        parts = []
        if built:
            size = sum(each.bytes for each in published) / 1e6
            parts.append(f"built and stored {_counted(built)} ({size:.1f} MB)")
        if pushed:
            parts.append(f"pushed {'them' if pushed == built else _counted(pushed)}")
        if parts:
            logger.info("%s", "; ".join(parts + self._misses(list(built))))

    def _misses(self, kinds: Sequence[str]) -> list[str]:
        """A first start of all has nothing to be compared with, which is no news."""
        by_reason: dict[str, list[str]] = {}
        for kind in kinds:
            folder = self._unexplained.pop(kind, None)
            if folder and (why := self._folders.explain(folder)).nearest:
                by_reason.setdefault(why.reason, []).append(kind)
        return [f"missed {', '.join(each)}: {reason}" for reason, each in by_reason.items()]


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(
        f"{count} {kind.removesuffix('s' * (count == 1))}" for kind, count in counts.items()
    )
