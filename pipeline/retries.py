"""Tells passing storage errors from lasting ones: waits out the first, words the second."""

import errno
import random
import time
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from pipeline.errors import RunError, UsageError

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE = 120.0  # seconds
FIRST_PATIENCE = 5.0  # with a store that has never answered, a typo is likelier than an outage

_PASSING_ERRNOS = {errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ESTALE, errno.ETIMEDOUT}
_PASSING_CODES = {"RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "BadDigest"}
_CREDENTIAL_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_CREDENTIAL_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"}
_answered: set[str] = set()


class Refused(UsageError):
    """The store works, and says no to this one file or folder."""


class Missing(Refused, FileNotFoundError):
    """There is no such file, folder or bucket."""


def retried(
    verb: str,
) -> Callable[[Callable[Concatenate[str, P], T]], Callable[Concatenate[str, P], T]]:
    """Decorate an operation on an address, so that it fails only with a one-line error."""

    def decorate(operation: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
        @wraps(operation)
        def attempt(address: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
            store, start, pause = address.rpartition("://")[0], time.monotonic(), 0.05
            while True:
                try:
                    result = operation(address, *args, **kwargs)
                except (UsageError, RunError, FileExistsError):
                    raise
                except Exception as error:
                    message = f"cannot {verb} {address}: {_cause(error)}"
                    if kind := _lasting(error, local=not store):
                        raise kind(message) from error
                    if _response(error):
                        _answered.add(store)
                    patience = PATIENCE if store in _answered else FIRST_PATIENCE
                    if time.monotonic() - start > patience:
                        _answered.discard(store)  # so that winding up does not wait as long again
                        raise RunError(f"{message} (tried for {patience:.0f} s)") from error
                    time.sleep(pause * random.uniform(0.5, 1.5))
                    pause = min(pause * 2, patience / 30)
                else:
                    _answered.add(store)
                    return result

        return attempt

    return decorate


def _lasting(error: Exception, *, local: bool) -> type[Exception] | None:
    """The error to raise, or None if trying again may help."""
    code = _response(error).get("Error", {}).get("Code")
    status = _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if code in _CREDENTIAL_CODES or type(error).__name__ in _CREDENTIAL_ERRORS:
        return UsageError
    if code in _PASSING_CODES or status in (408, 429) or status >= 500:
        return None
    if status == 412:
        return FileExistsError
    if isinstance(error, FileNotFoundError):
        return Missing
    if status or isinstance(error, PermissionError):
        return Refused
    if type(error).__name__ == "ParamValidationError":
        return UsageError
    if not local or (number := getattr(error, "errno", None)) in _PASSING_ERRNOS:
        return None
    exhausted = number in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return RunError if exhausted or isinstance(error, MemoryError) else Refused


def _response(error: Exception) -> dict[str, Any]:
    """S3's answer, which s3fs keeps on the cause of the OSError that it raises."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    return response if isinstance(response, dict) else {}


def _cause(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())
