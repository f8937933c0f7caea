"""The host and the registered domain of a web address, by a bundled and pinned list of public suffixes."""

import functools
import ipaddress
import re
from urllib.parse import unquote, urlsplit

from publicsuffixlist import PublicSuffixList

from pipelines.dataset.errors import quoted

_HAS_SCHEME = re.compile(r"(?:[a-z][a-z0-9+.-]*:)?//", re.IGNORECASE)
_HOST = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)+")
_LONGEST_HOST = 253


def host_of(url: str) -> str | None:
    """In lower case and ASCII, without port or final dot. A bare host will do for `url`. None if there is no host."""
    url = url.strip()
    try:
        host = unquote(urlsplit(url if _HAS_SCHEME.match(url) else f"//{url}").hostname or "")
        if len(host) > _LONGEST_HOST + 1:
            return None
        if ":" in host:
            return str(ipaddress.IPv6Address(host))
        host = (host if host.isascii() else host.encode("idna").decode()).lower().removesuffix(".")
    except ValueError:
        return None
    return host if _HOST.fullmatch(host) else None


def registered_domain(url: str) -> str | None:
    """`bbc.co.uk` for `https://news.bbc.co.uk/a`. An IP address, or a host that is itself a suffix, stands as it is."""
    host = host_of(url)
    if host is None or ":" in host or host.rpartition(".")[2].isdecimal():
        return host
    domain = _suffixes().privatesuffix(host) or host
    # www.gov.uk and gov.uk are one site, although the list makes a registered domain of the first.
    return domain.removeprefix("www.") if domain.count(".") > 1 else domain


def domain_named(spelling: str) -> str:
    """For a line of --exclude-users."""
    if len(spelling.split()) > 1:
        raise ValueError("the line holds more than a domain or a URL")
    if domain := registered_domain(spelling):
        return domain
    raise ValueError(f"{quoted(spelling)} is neither a domain nor a URL")


@functools.cache
def _suffixes() -> PublicSuffixList:
    """Without the list's private section, so all of blogspot.com is one user, and no blog is split."""
    return PublicSuffixList(only_icann=True)
