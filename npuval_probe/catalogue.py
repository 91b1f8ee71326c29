"""The one catalogue, which the controller and the node both read."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import runpy

from npuval_probe import checks
from npuval_probe.check import DECLARED, Check

# The checks that the runner itself leans on.
LOADS = "stack.loads"
AS_EXPECTED = "stack.as_expected"
CANARY = "stack.card_opens"
FEATURES = "stack.features"
CLEAN_EXIT = "stack.clean_exit"
HEALTH = "health.status"


@functools.cache
def built_in() -> dict[str, Check]:
    for module in pkgutil.iter_modules(checks.__path__):
        importlib.import_module(f"{checks.__name__}.{module.name}")
    return dict(DECLARED)


def declared_in(path: str) -> dict[str, Check]:
    """The checks in one of the operator's own files."""
    ours = built_in()
    try:
        runpy.run_path(path, run_name="npuval_checks")
        return {name: check for name, check in DECLARED.items() if name not in ours}
    finally:
        for name in DECLARED.keys() - ours.keys():
            del DECLARED[name]
