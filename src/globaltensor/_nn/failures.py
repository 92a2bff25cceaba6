"""A job that may fail on some ranks, such as reading a file, and must then fail on all."""

from collections.abc import Callable
from typing import Any

from globaltensor._world.current import current_world
from globaltensor._world.errors import name_ranks
from globaltensor._world.interface import Intent


def on_each_rank(action: str, job: Callable[[], Any], detail: str = "") -> list[Any]:
    """Return every rank's small result, or raise on all the error of the first that had one."""
    result = failure = cause = None
    try:
        result = job()
    except Exception as error:
        cause, failure = error, _portable(error)
    results, failures = zip(
        *current_world().share(Intent(action, detail), (result, failure)), strict=True
    )
    if first := next(filter(None, failures), None):
        kind, number, text, path = first
        ranks = name_ranks(rank for rank, own in enumerate(failures) if own == first)
        text = f"{action} failed on {ranks}: {text}"
        raise (OSError(number, text, path) if number else kind(text)) from cause
    return list(results)


def on_one_rank(action: str, rank: int, job: Callable[[], Any]) -> Any:
    """Give every rank the result of a job that one of them runs, or raise its error on all."""
    own = job if current_world().rank == rank else lambda: None
    return on_each_rank(action, own, f"on rank {rank}")[rank]


def _portable(error: Exception) -> tuple[type[Exception], int | None, str, Any]:
    if isinstance(error, OSError) and error.errno:
        return OSError, error.errno, str(error.strerror), error.filename
    kind = next(
        (x for x in (TypeError, ValueError, ImportError) if isinstance(error, x)), RuntimeError
    )
    return kind, None, str(error) or type(error).__name__, None
