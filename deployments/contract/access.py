"""Who may call, and the certificate that the listeners show."""

import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass, field

from deployments.contract.errors import TagserveError

API_KEY_VARIABLE = "TAGSERVE_API_KEY"
# An id that is safe to repeat in a header and a log.
REQUEST_ID = re.compile(rb"[\w.:=+/-]{1,128}")


@dataclass(frozen=True)
class Tls:
    """A certificate and its key, as PEM text, so that a router's node needs no files."""

    certificate: bytes
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class Access:
    """The keys that callers may present, held only as digests, and the listeners' certificate."""

    api_keys: tuple[bytes, ...] = ()
    admin_keys: tuple[bytes, ...] = ()
    tls: Tls | None = None
    anonymous: bool = False

    @property
    def is_local_only(self) -> bool:
        """Whether the server is only for programs on its own machine, which need no key."""
        return not (self.api_keys or self.anonymous)

    def check_listener(self, host: str, listener: str, other_cure: str) -> None:
        """Refuses to start where others could come in with no key, unless the user has allowed that."""
        if self.is_local_only and not is_loopback(host):
            raise TagserveError(
                "bad_request",
                f"{listener} would let anyone who can reach {host} use the models, since there is no API "
                f"key. Set $TAGSERVE_API_KEY or --api-key-file, or {other_cure}. To let others in with no "
                "key, pass --anonymous (in a config file, `anonymous: true`).",
            )

    def check(self, key: bytes | None) -> None:
        if self.api_keys and not _is_among(key, self.api_keys + self.admin_keys):
            raise _refusal(key, "This server needs an API key.")

    def check_admin(self, key: bytes | None) -> None:
        """Requires an admin key, on a server that has any keys. An API key may not change what is served."""
        if not (self.api_keys or self.admin_keys) or _is_among(key, self.admin_keys):
            return
        if _is_among(key, self.api_keys):
            raise TagserveError(
                "forbidden", "This call needs an admin key (--admin-key-file), not an API key."
            )
        raise _refusal(key, "This call needs an admin key.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def presented_key(authorization: bytes | None, api_key: bytes | None) -> bytes | None:
    """Returns the caller's key, given the values of the two headers that may carry one."""
    scheme, _, token = (authorization or b"").partition(b" ")
    return api_key or (token.strip() if scheme.lower() == b"bearer" else None)


def _is_among(key: bytes | None, digests: tuple[bytes, ...]) -> bool:
    """Checks a key against the digests, in a time that does not show which matches or how nearly."""
    given = digest(key or b"")
    return sum(hmac.compare_digest(given, each) for each in digests) > 0


def _refusal(key: bytes | None, need: str) -> TagserveError:
    advice = "The one that was sent is not valid." if key else "Send it as `Authorization: Bearer KEY`."
    return TagserveError("unauthenticated", f"{need} {advice}")
