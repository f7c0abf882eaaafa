class UnavailableError(Exception):
    """An engine that can't run here. The message says how to get it."""
