class LoadTestError(Exception):
    """A run cannot start or go on. The message names the cause, in words for the user."""
