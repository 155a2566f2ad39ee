"""Every request goes to a server that the test starts on loopback."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer

from swarm_ray.agent import web_client
from swarm_ray.agent.web_client import WebPage, download_page, is_address_allowed
from swarm_ray.utils.errors import RefusedError

HTML = """<html><head><style>p { color: red }</style><script>var hidden;</script></head>
<body><h1>Guide</h1><pre><code>if a:\n    b()</code></pre><a href="next">Next</a></body></html>"""


@pytest.fixture
async def start_web_server():
    servers = []

    async def start_server(handle_request):
        async def record_request(request):
            server.paths.append(request.path)
            return await handle_request(request)

        app = web.Application()
        app.router.add_get("/{path:.*}", record_request)
        servers.append(server := HttpServer(app))
        server.paths = []
        await server.start_server()
        return server

    yield start_server
    for server in servers:
        await server.close()


async def serve_html(request):
    return web.Response(text=HTML, content_type="text/html")


def make_redirect_handler(location):
    async def redirect_request(request):
        return web.Response(status=302, headers={"Location": str(location)})

    return redirect_request


@pytest.mark.parametrize(
    "host",
    ["10.0.0.1", "100.64.0.1", "169.254.0.1", "0.0.0.0", "224.0.0.1", "::", "fd00::1", "fe80::1", "fec0::1"],
)
def test_host_ports_do_not_allow_other_private_addresses(host):
    assert not is_address_allowed(host, 80, [80])


@pytest.mark.parametrize("prefix", ["", "::ffff:", "64:ff9b::"])
def test_embedded_ipv4_address_is_classified_as_ipv4(prefix):
    assert is_address_allowed(f"{prefix}1.2.3.4", 80, ())
    assert not is_address_allowed(f"{prefix}10.0.0.1", 80, ())
    assert not is_address_allowed(f"{prefix}127.0.0.1", 80, ())


async def test_redirected_page_becomes_markdown_with_absolute_links(start_web_server):
    server = await start_web_server(serve_html)
    redirector = await start_web_server(make_redirect_handler(server.make_url("/docs/")))

    text = (await download_page(str(redirector.make_url("/")), [server.port, redirector.port], {})).extract_text()

    assert text.startswith("# Guide")
    assert "if a:\n    b()" in text
    assert f"[Next]({server.make_url('/docs/next')})" in text
    assert "hidden" not in text


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_loopback_port_without_grant_is_refused_also_after_redirect(start_web_server, host):
    server = await start_web_server(serve_html)
    url = f"http://{host}:{server.port}/"
    redirector = await start_web_server(make_redirect_handler(url))

    for start_url in (url, str(redirector.make_url("/"))):
        with pytest.raises(RefusedError, match="host_ports"):
            await download_page(start_url, [redirector.port], {})

    assert server.paths == []


async def test_proxy_is_used_only_for_an_allowed_target(start_web_server, monkeypatch):
    proxy = await start_web_server(serve_html)
    target = await start_web_server(serve_html)
    monkeypatch.setattr(web_client, "select_proxy", lambda url, environ: str(proxy.make_url("")))

    with pytest.raises(RefusedError, match="not public"):
        await download_page(str(target.make_url("/refused")), (), {})
    await download_page(str(target.make_url("/allowed")), [target.port], {})

    assert proxy.paths == ["/allowed"]
    assert target.paths == []


@pytest.mark.parametrize(("location", "expected"), [("/", "more than 10 redirects"), ("file:///a.txt", "not an http")])
async def test_invalid_redirect_is_refused(start_web_server, location, expected):
    server = await start_web_server(make_redirect_handler(location))

    with pytest.raises(RefusedError, match=expected):
        await download_page(str(server.make_url("/")), [server.port], {})


async def test_size_limit_applies_after_decompression(start_web_server):
    async def serve_compressed_body(request):
        response = web.Response(body=b"a" * (web_client.MAX_BODY_BYTES + 1))
        response.enable_compression(web.ContentCoding.gzip)
        return response

    server = await start_web_server(serve_compressed_body)

    with pytest.raises(RefusedError, match="larger than"):
        await download_page(str(server.make_url("/")), [server.port], {})


async def test_stalled_server_times_out(start_web_server, monkeypatch):
    monkeypatch.setattr(web_client, "TIMEOUT_SECONDS", 0.05)
    release_event = asyncio.Event()

    async def wait_for_release(request):
        await release_event.wait()
        return web.Response()

    server = await start_web_server(wait_for_release)

    with pytest.raises(RefusedError, match="not downloaded within"):
        await download_page(str(server.make_url("/")), [server.port], {})
    release_event.set()


@pytest.mark.parametrize(("charset", "body"), [("latin-1", b"caf\xe9"), ("unknown", "café".encode())])
def test_text_is_decoded_by_its_charset(charset, body):
    assert WebPage("http://a.test/", "text/plain", charset, body).extract_text() == "café"


@pytest.mark.parametrize(
    "tag", ['<meta charset="Shift_JIS">', '<meta http-equiv="Content-Type" content="text/html; charset=Shift_JIS">']
)
def test_html_without_charset_header_is_decoded_by_its_meta_tag(tag):
    body = f"{tag}<p>日本語</p>".encode("shift_jis")

    assert WebPage("http://a.test/", "text/html", None, body).extract_text().strip() == "日本語"


def test_binary_body_is_refused():
    with pytest.raises(RefusedError, match="application/zip"):
        WebPage("http://a.test/", "application/zip", None, b"PK\0").extract_text()


def test_deeply_nested_html_keeps_the_outer_text():
    body = b"<p>Outer</p>" + b"<div>" * 20_000 + b"Inner"

    assert "Outer" in WebPage("http://a.test/", "text/html", None, body).extract_text()
