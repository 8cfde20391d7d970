"""Packages that only some functions need."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(op: str, extra: str) -> Iterator[None]:
    """Stands around the imports that `extra` provides, to say how to get them."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or extra).partition(".")[0]
        raise ModuleNotFoundError(
            f"{op}: needs the package {package}; install it, or brickwork with its '{extra}' extra",
            name=error.name,
        ) from error
