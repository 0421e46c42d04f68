"""Keeps web pages away from a server that has no API key.

Any page can make its visitor's browser post to a local port, and by pointing its own name at that port it can read
the answers too. The browser then sends the page's name as `Origin` or as `Host`.
"""

import ipaddress
import socket
from urllib.parse import urlsplit

from pipeline.config.schema import ServeSettings, is_loopback
from pipeline.serve.ports import API_KEY


class OriginGuard:
    def __init__(self, settings: ServeSettings) -> None:
        self._is_local = is_loopback(settings.host)
        self._names = {name.lower() for name in (settings.host, *settings.allowed_hosts)}
        if not self._is_local:
            self._names.add(socket.gethostname().lower())

    def foreign_header(self, host: str | None, origin: str | None) -> str | None:
        """Returns the name of the header that shows another site, if one does."""
        if host is not None and not self._is_own_host(_hostname(f"//{host}")):
            return "Host"
        if origin is not None and not self._is_known(_hostname(origin)):
            return "Origin"
        return None

    def _is_known(self, name: str) -> bool:
        return name in self._names or is_loopback(name)

    def _is_own_host(self, name: str) -> bool:
        # Behind NAT a server does not know its address, and no page can point an address elsewhere.
        return self._is_known(name) or (not self._is_local and _is_address(name))


def foreign_site_message(header: str) -> str:
    cause = f"The {header} header names another site, and this server has no API key"
    return f"{cause}. Start it with {API_KEY} set, or add the name to serve.allowed_hosts."


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
