"""The keys that a service takes, and which of them a request bears."""

import hashlib
import hmac
import os
import secrets
from typing import NamedTuple

from starlette.datastructures import Headers

from bentobelt.errors import Unauthorized
from bentobelt.runtime.telemetry.usage import TokenLimit
from bentobelt.settings import Settings

OWN_KEY_VARIABLE = "_BENTOBELT_OWN_KEY"


class Key(NamedTuple):
    name: str
    limit: TokenLimit | None = None
    is_admin: bool = False


NO_KEY = Key("")


def own_key() -> str:
    """For the calls that a service makes to itself. Workers inherit it from the process that first asks."""
    return os.environ.setdefault(OWN_KEY_VARIABLE, secrets.token_urlsafe())


class Keys:
    def __init__(self, settings: Settings, are_asked_for: bool) -> None:
        keys = [(secret, Key(f"key{index}")) for index, secret in enumerate(settings.api_keys)]
        for name, named in settings.named_keys.items():
            limit = TokenLimit(named.tokens_per_minute) if named.tokens_per_minute else None
            keys.append((named.key, Key(name, limit)))
        self._is_one_needed = are_asked_for and bool(keys)
        if self._is_one_needed:
            keys.append((own_key(), Key("service")))
        if settings.admin_key:
            keys.append((settings.admin_key, Key("admin", is_admin=True)))
        self._keys = [(_digest(secret), key) for secret, key in keys]

    def borne_by(self, headers: Headers) -> Key:
        if not self._keys:
            return NO_KEY
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for secret in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            given = _digest(secret.strip())
            matches = [key for digest, key in self._keys if hmac.compare_digest(given, digest)]
            if matches:
                return matches[0]
        if self._is_one_needed:
            raise Unauthorized("a valid API key is needed, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'")
        return NO_KEY


def _digest(key: str) -> bytes:
    """Of one length for every key, so that the time of a comparison tells nothing."""
    return hashlib.sha256(key.encode()).digest()
