from engines.errors import EngineError


class LaunchError(EngineError):
    """An engine cannot be started. The message names the cause and, where it is known, the fix."""
