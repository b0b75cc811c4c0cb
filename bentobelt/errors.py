"""The errors that callers may see. Each carries the HTTP status that it becomes."""


class BentobeltError(Exception):
    """A failure whose message is meant for the caller. Any other exception is logged, and shown as a bare 500."""

    status = 500
    code = "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequest(BentobeltError, ValueError):
    """The request is at fault, and sending it again will not help."""

    status = 400
    code = "invalid_request"


class InvalidRow(InvalidRequest):
    """One item of a list is at fault. It is named as `texts.3` is, counting from 0."""

    def __init__(self, field: str, index: int, reason: str) -> None:
        super().__init__(f"{field}.{index}: {reason}", f"{field}.{index}")
        self.index = index
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str, int, str]]:
        return InvalidRow, (str(self.param).rpartition(".")[0], self.index, self.reason)


class PromptTooLong(InvalidRequest):
    """The prompt leaves too little of the context. Agents shorten their history when they see this code.

    `tokens` is a lower bound for a prompt that was too long to encode.
    """

    code = "context_length_exceeded"

    def __init__(self, message: str, param: str | None = None, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message, param)
        self.tokens = tokens
        self.context = context


class Unauthorized(BentobeltError):
    """The API key is missing or wrong."""

    status = 401
    code = "invalid_api_key"


class Forbidden(BentobeltError):
    """The key may not do this."""

    status = 403
    code = "forbidden"


class UnknownModel(InvalidRequest):
    """The request names a model that is not served here."""

    status = 404
    code = "model_not_found"


class TooLarge(InvalidRequest):
    """The request's body is over the limit."""

    status = 413
    code = "request_too_large"


class Overloaded(BentobeltError):
    """The queue is full. Try again later."""

    status = 429
    code = "queue_full"


class RateLimited(Overloaded):
    """The key has used its tokens for now."""

    code = "rate_limit_exceeded"

    def __init__(self, message: str, retry_seconds: int) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class Unavailable(BentobeltError):
    """No replica can take the call: it is stopping, stuck or dead."""

    status = 503
    code = "unavailable"


class WorkerLost(Unavailable):
    """The worker process that had the call has ended. The call may have run in part."""


class TimedOut(BentobeltError, TimeoutError):
    """The request made no progress within its deadline."""

    status = 504
    code = "timeout"


class StartupError(BentobeltError):
    """A setting or a model is unusable. The message is one line that says which, and why."""


def brief(error: BaseException) -> str:
    """The first line of a foreign exception, for a message of ours."""
    lines = str(error).strip().splitlines()
    first = lines[0] if lines else type(error).__name__
    return first[:300]


class Unsupported(Exception):
    """A path cannot run a model. The message says why, and ends up in a StartupError if no other path can."""
