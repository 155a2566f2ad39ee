"""Downloads a web page for a model. It runs outside the sandbox, so it connects only to public addresses."""

import asyncio
import errno
import re
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import aiohttp
from yarl import URL

from swarm_ray import __version__
from swarm_ray.models.transport import select_proxy
from swarm_ray.utils.errors import RefusedError

MAX_BODY_BYTES = 5_000_000
MAX_REDIRECTS = 10
TIMEOUT_SECONDS = 30

_HTML_TYPES = ("text/html", "application/xhtml+xml")
_META_CHARSET_PATTERN = re.compile(rb"""(?i)<meta\b[^>]*\bcharset\s*=\s*["']?([\w-]+)""")
_META_CHARSET_SEARCH_BYTES = 1024  # The HTML standard requires the declaration within this prefix.
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_NAT64_NETWORK = ip_network("64:ff9b::/96")
_AZURE_HOST_ADDRESS = IPv4Address("168.63.129.16")  # A platform endpoint in a public range.
_HEADERS = {"User-Agent": f"swarm-ray/{__version__}", "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8"}


@dataclass(frozen=True)
class WebPage:
    """A successful response. `url` is the one after redirects."""

    url: str
    media_type: str
    charset: str | None
    body: bytes

    def extract_text(self) -> str:
        """Return the body as text, with HTML converted to Markdown. Raise RefusedError if it is binary."""
        from html_to_markdown import ConversionOptions, convert

        try:
            text = self.body.decode(self.charset or self._find_meta_charset() or "utf-8-sig", "replace")
        except LookupError, ValueError:
            text = self.body.decode(errors="replace")
        if "\0" in text or self.media_type == "application/pdf":
            raise RefusedError(f"{self.url} is not text: its type is {self.media_type}. Download it with a command.")
        if self.media_type not in _HTML_TYPES:
            return text
        options = ConversionOptions(extract_metadata=False, skip_images=True, compact_tables=True, base_url=self.url)
        try:
            return convert(text, options).content or ""
        except Exception as error:  # The library's errors share no base class with those of its native module.
            raise RefusedError(f"The HTML of {self.url} cannot be converted: {error}") from None

    def _find_meta_charset(self) -> str | None:
        match = _META_CHARSET_PATTERN.search(self.body, 0, _META_CHARSET_SEARCH_BYTES)
        return match[1].decode() if match and self.media_type in _HTML_TYPES else None


def is_address_allowed(host: str, port: int, host_ports: Collection[int]) -> bool:
    """Return whether the IP address `host` is public, or is loopback with `port` in `host_ports`."""
    address = ip_address(host)
    if isinstance(address, IPv6Address):
        if address.is_site_local:
            return False
        if address in _NAT64_NETWORK:
            return is_address_allowed(str(IPv4Address(address.packed[-4:])), port, ())
        address = address.ipv4_mapped or address
    if address.is_loopback:
        return port in host_ports
    return address.is_global and not (address.is_multicast or address.is_reserved or address == _AZURE_HOST_ADDRESS)


async def download_page(url: str, host_ports: Collection[int], environ: Mapping[str, str]) -> WebPage:
    """Send a GET request for `url` and follow its redirects, through the proxy in `environ` if there is one.

    Raises RefusedError on any failure, or if an address does not satisfy `is_address_allowed`.
    """
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                response = await _send_request(URL(url), host_ports, environ)
                if isinstance(response, WebPage):
                    return response
                url = response
    except TimeoutError:
        raise RefusedError(f"{url} was not downloaded within {TIMEOUT_SECONDS} seconds.") from None
    except aiohttp.ClientConnectorError as error:
        raise RefusedError(f"{url} cannot be reached: {error.os_error}") from None
    except aiohttp.ClientHttpProxyError as error:  # Its text has the proxy's URL, which may contain a password.
        raise RefusedError(f"The proxy responded to {url} with HTTP status {error.status}.") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise RefusedError(f"{url} cannot be fetched: {error}") from None
    raise RefusedError(f"{url} was reached after more than {MAX_REDIRECTS} redirects.")


async def _send_request(url: URL, host_ports: Collection[int], environ: Mapping[str, str]) -> WebPage | str:
    """Return the page at `url`, or the URL that it redirects to."""
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise RefusedError(f"{url} is not an http:// or https:// URL.")
    if proxy := select_proxy(str(url), environ):
        # The socket connects to the proxy, so the target is resolved and validated separately.
        for address_info in await asyncio.get_running_loop().getaddrinfo(url.raw_host, url.port):
            _validate_address(host_ports, address_info)
    # Validating each socket's address leaves no interval in which DNS could change its answer.
    connector = aiohttp.TCPConnector(socket_factory=None if proxy else partial(_create_socket, host_ports))
    async with (
        aiohttp.ClientSession(connector=connector, headers=_HEADERS, proxy=proxy) as session,
        session.get(url, allow_redirects=False) as response,
    ):
        if response.status in _REDIRECT_STATUSES and (location := response.headers.get("Location")):
            return str(url.join(URL(location)))
        if response.status >= 300:
            raise RefusedError(f"{url} responded with HTTP status {response.status}.")
        body = bytearray()
        async for chunk in response.content.iter_chunked(2**16):
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise RefusedError(f"{url} is larger than {MAX_BODY_BYTES:,} bytes. Download it with a command.")
        return WebPage(str(url), response.content_type, response.charset, bytes(body))


def _create_socket(host_ports: Collection[int], address_info: aiohttp.AddrInfoType) -> socket.socket:
    _validate_address(host_ports, address_info)
    return socket.socket(*address_info[:3])


def _validate_address(host_ports: Collection[int], address_info: aiohttp.AddrInfoType) -> None:
    host, port = address_info[4][:2]
    if not is_address_allowed(host, port, host_ports):
        raise PermissionError(errno.EACCES, "its address is not public. A port on localhost needs `host_ports`.")
