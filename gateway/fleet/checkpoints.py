"""Whether two engines serve the same weights, as far as their names tell."""

import re
from functools import lru_cache

_CACHED = re.compile(r"models--[^/]+?--([^/]+)/snapshots/")
_HUB_ID = re.compile(r"[\w.-]+/([\w.-]+)")


@lru_cache(maxsize=1024)  # every backend is asked again whenever one of them changes state
def identity(checkpoint: str | None, declared: bool) -> str | None:
    """The name without its owner, since mirrors keep it. None for a folder, whose name proves nothing."""
    if not checkpoint:
        return None
    if match := _CACHED.search(checkpoint) or (checkpoint[0] != "." and _HUB_ID.fullmatch(checkpoint)):
        return match[1].lower().removeprefix("meta-")
    return checkpoint.rstrip("/").rpartition("/")[2].lower() if declared else None
