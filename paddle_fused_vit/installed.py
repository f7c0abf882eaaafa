"""Python looks in the current folder first, so inside a clone it finds the sources, which have no kernels."""

import filecmp
import sys
from pathlib import Path

from .notice import notify


def installed_folder() -> str | None:
    """The copy of the package to use in the place of this one: the first with kernels, if this has none."""
    here = Path(__file__).parent
    copies = (here, *(Path(root, here.name) for root in sys.path))
    built = next((copy for copy in copies if any(copy.glob("native/_native*.so"))), here)
    if built is here:
        return None
    sources = [str(path.relative_to(here)) for path in here.rglob("*.py")]
    if len(filecmp.cmpfiles(here, built, sources, shallow=False)[0]) < len(sources):
        notify(f"{here} has no kernels, so the copy in {built} runs, which differs. To run this one: pip install -e .")
    return str(built)
