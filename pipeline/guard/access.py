"""Decides who may use a server, and who shares its cached prefixes.

Clients need the API key. If there is no key, any client that is not a web page is let in.
"""

import hashlib
import hmac
import ipaddress
import json
import socket
from collections.abc import Mapping, Sequence
from typing import Any, Protocol
from urllib.parse import urlsplit

API_KEY_VARIABLE = "PIPELINE_API_KEY"
WRONG_KEY_MESSAGE = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
# Requests share cached prefixes only if they agree on all of these.
CACHE_OWNER_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")


class _HostSettings(Protocol):
    """The values of `serve.host` and `serve.allowed_hosts`."""

    @property
    def host(self) -> str: ...

    @property
    def allowed_hosts(self) -> Sequence[str]: ...


def is_loopback(host: str) -> bool:
    """Returns whether an address or host name can be reached only from this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def cache_owner(fields: Mapping[str, Any]) -> str | None:
    """Returns a digest of a request's `CACHE_OWNER_FIELDS`, or None if all of them are missing or empty."""
    given = {name: fields[name] for name in CACHE_OWNER_FIELDS if fields.get(name) not in (None, "")}
    if not given:
        return None
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()


def has_api_key(authorization: str, api_key: str) -> bool:
    """Returns whether the value of an `Authorization` header is `Bearer` followed by the API key."""
    scheme, _, token = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), api_key.encode())


class OriginGuard:
    """Keeps web pages away from a server that has no API key.

    Any page can make its visitor's browser post to a local port, and can read the responses by pointing its own name
    at that port (DNS rebinding). In both cases the browser sends the page's name, as `Origin` or as `Host`.
    """

    def __init__(self, settings: _HostSettings) -> None:
        self._is_loopback_only = is_loopback(settings.host)
        self._allowed_names = {name.lower() for name in (settings.host, *settings.allowed_hosts)}
        if not self._is_loopback_only:
            self._allowed_names.add(socket.gethostname().lower())

    def find_foreign_header(self, host: str | None, origin: str | None) -> str | None:
        """Returns "Host" or "Origin" if that header names another site, and None if the request is allowed."""
        if host is not None and not self._is_own_host(_hostname(f"//{host}")):
            return "Host"
        if origin is not None and not self._is_allowed_name(_hostname(origin)):
            return "Origin"
        return None

    def _is_allowed_name(self, name: str) -> bool:
        """Returns whether a host name is a loopback name, this server's own, or in `serve.allowed_hosts`."""
        return name in self._allowed_names or is_loopback(name)

    def _is_own_host(self, name: str) -> bool:
        """Returns whether the name in a `Host` header refers to this server."""
        if self._is_allowed_name(name):
            return True
        # Behind NAT a server does not know its own IP address. Any address is safe, since a page cannot rebind one.
        return not self._is_loopback_only and _is_ip_address(name)


def foreign_site_message(header: str) -> str:
    """Returns the error message for a request whose `Host` or `Origin` header names another site."""
    return (
        f"The {header} header names another site, and this server has no API key. "
        f"Start the server with {API_KEY_VARIABLE} set, or add the name to serve.allowed_hosts."
    )


def _hostname(url: str) -> str:
    """Returns the URL's host name in lower case, or an empty string if it has none or is malformed."""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
