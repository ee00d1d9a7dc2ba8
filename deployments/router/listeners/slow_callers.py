"""How slowly a caller may send, on HTTP and TCP alike."""

from deployments.contract.errors import TagserveError

_SLOWEST_BYTES_PER_SECOND = 256


def extended(due: float, received: int, now: float, idle_timeout: float) -> float:
    """Moves a deadline on for the bytes received, up to the idle timeout. A slow trickle runs out."""
    return min(now + idle_timeout, due + received / _SLOWEST_BYTES_PER_SECOND)


def slow_header(header_timeout: float) -> TagserveError:
    message = f"The request's header took over the limit of {header_timeout:g} s."
    return TagserveError("too_slow", f"{message} Send it at once, or raise --header-timeout.")


def slow_body(idle_timeout: float) -> TagserveError:
    return TagserveError(
        "too_slow",
        f"The request stopped for over the limit of {idle_timeout:g} s (--idle-timeout), or came at under "
        f"{_SLOWEST_BYTES_PER_SECOND} bytes a second. Send it again.",
    )
