"""Python looks in the current folder first, so inside a clone it finds the sources, which have no kernels."""

import sys
from pathlib import Path


def installed_folder() -> str | None:
    """The copy of the package to use in the place of this one: the first with kernels, if this has none."""
    here = Path(__file__).parent
    copies = (here, *(Path(root, here.name) for root in sys.path))
    built = next((copy for copy in copies if any(copy.glob("native/_native*.so"))), here)
    return None if built is here else str(built)
