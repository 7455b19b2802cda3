"""Answer questions from cached, composed model states. docs/python.md has examples."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from statecache.answer import Answer, Found
    from statecache.api import StateCache, encode, open_store
    from statecache.errors import StatecacheError
    from statecache.progress import Reporter

__version__ = "0.1.0"
__all__ = ["Answer", "Found", "Reporter", "StateCache", "StatecacheError", "encode", "open_store"]


def __getattr__(name: str) -> object:
    """Every command imports this package, and most need none of these."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "errors" if name == "StatecacheError" else "api"
    return getattr(import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
