"""Who may call, and the certificate that the listeners show."""

import hashlib
import hmac
from dataclasses import dataclass, field

from deployments.contract.errors import TagserveError


@dataclass(frozen=True)
class Tls:
    """As PEM text, so that a router's node needs no files."""

    certificate: bytes
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class Access:
    """Keys are held only as digests."""

    api_keys: tuple[bytes, ...] = ()
    admin_keys: tuple[bytes, ...] = ()
    tls: Tls | None = None

    def check(self, key: bytes | None) -> None:
        if self.api_keys and not _is_among(key, self.api_keys + self.admin_keys):
            raise _refusal(key, "This server needs an API key.")

    def check_admin(self, key: bytes | None) -> None:
        """For calls that change what is served. An API key never may."""
        if not (self.api_keys or self.admin_keys) or _is_among(key, self.admin_keys):
            return
        if _is_among(key, self.api_keys):
            raise TagserveError(
                "forbidden", "This call needs an admin key (--admin-key-file), not an API key."
            )
        raise _refusal(key, "This call needs an admin key.")


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def presented_key(authorization: bytes | None, api_key: bytes | None) -> bytes | None:
    """From the values of the two headers that may carry one."""
    scheme, _, token = (authorization or b"").partition(b" ")
    return api_key or (token.strip() if scheme.lower() == b"bearer" else None)


def _is_among(key: bytes | None, digests: tuple[bytes, ...]) -> bool:
    """Takes the same time whichever key matches, and however nearly."""
    given = digest(key or b"")
    return sum(hmac.compare_digest(given, each) for each in digests) > 0


def _refusal(key: bytes | None, need: str) -> TagserveError:
    advice = "The one that was sent is not valid." if key else "Send it as `Authorization: Bearer KEY`."
    return TagserveError("unauthenticated", f"{need} {advice}")
