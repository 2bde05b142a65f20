import resource
from contextlib import suppress

WHEN_UNLIMITED = 1_000_000  # a soft limit cannot itself be unlimited


def allow_many_files() -> None:
    """Every connection takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, WHEN_UNLIMITED) if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
