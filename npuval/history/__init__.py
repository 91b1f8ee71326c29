"""The record of every run and finding, in SQLite or PostgreSQL."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npuval.history.database import HistoryError
    from npuval.history.outbox import Letter
    from npuval.history.store import History
    from npuval.history.trends import Offender, Point

__all__ = ["History", "HistoryError", "Letter", "Offender", "Point"]

_MODULES = dict(zip(__all__, ["store", "database", "outbox", "trends", "trends"], strict=True))

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # On first use, so that `glance` can be imported without SQLAlchemy.
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
