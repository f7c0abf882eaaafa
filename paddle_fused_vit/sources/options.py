from collections.abc import Mapping
from typing import Any


def option(config: Mapping[str, Any], key: str, *supported: Any) -> Any:
    """The value of an option, which defaults to the first that we implement. Others are refused."""
    value = config.get(key, supported[0])
    if value not in supported:
        raise ValueError(f"{key}={value!r} is not implemented. It must be {' or '.join(map(repr, supported))}.")
    return value
