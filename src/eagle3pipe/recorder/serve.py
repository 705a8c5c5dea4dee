"""Starts the recorder, and stops it once the requests in flight have ended."""

import asyncio
import logging
import signal
from contextlib import closing, suppress
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from pydantic import ByteSize, TypeAdapter
from yarl import URL

from eagle3pipe.recorder.proxy import Proxy
from eagle3pipe.recorder.status import Traffic, showing_status
from eagle3pipe.recorder.writer import RowWriter
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.processes import raise_open_file_limit

log = logging.getLogger(__name__)

_HEADER_BYTES = 2**16  # what the servers take
_BACKLOG = 2048  # likewise
_SMALLEST_CAP = 10**6  # a smaller one has lost its unit, and would delete all recordings
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1", "0.0.0.0", "::")


def record_traffic(address: str, folder: Path, host: str, port: int, max_size: str) -> None:
    """Run until SIGINT or SIGTERM."""
    url = _server_url(address, host, port)
    raise_open_file_limit()
    traffic = Traffic()
    writer = RowWriter(folder, _size_cap(max_size), traffic)
    asyncio.run(_serve(url, folder, host, port, writer, traffic))


def _server_url(address: str, host: str, port: int) -> str:
    """Return the server's root. Clients know it with /v1, so that is accepted too."""
    try:
        url = URL(address)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.user or url.query_string:
        raise Refusal(
            "The server's address is not a plain HTTP one.",
            "Write it like http://127.0.0.1:8000, without a key: clients send their own.",
        )
    both_local = url.host in _LOCAL_HOSTS and host in _LOCAL_HOSTS
    if url.port == port and (url.host == host or both_local):
        finding = f"The recorder would listen on the server's own port, {port}."
        raise Refusal(finding, "Choose another --port.")
    return str(url).rstrip("/").removesuffix("/v1")


def _size_cap(text: str) -> int:
    with suppress(ValueError):
        size = TypeAdapter(ByteSize).validate_python(text)
        if size >= _SMALLEST_CAP:
            return size
    raise Refusal(f"--max-size {text} is not a size of at least 1MB.", "Write it like 500MB or 20GB.")


def _client() -> aiohttp.ClientSession:
    """It adds nothing to a request, limits nothing, and reuses no connection that the server may close."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        max_field_size=_HEADER_BYTES,
    )


def _is_not_about_a_malformed_request(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


async def _serve(url: str, folder: Path, host: str, port: int, writer: RowWriter, traffic: Traffic) -> None:
    stopping = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stopping.set)
    in_flight = 0

    @web.middleware
    async def count_in_flight(request: web.Request, handler: Handler) -> web.StreamResponse:
        nonlocal in_flight
        in_flight += 1
        try:
            response = await handler(request)
        finally:
            in_flight -= 1
        if stopping.is_set():
            response.force_close()  # or its connection would bring more
        return response

    # aiohttp's report of a malformed request quotes its headers, keys included.
    logging.getLogger("aiohttp.server").addFilter(_is_not_about_a_malformed_request)
    async with _client() as client:
        app = web.Application(middlewares=[count_in_flight])
        app.router.add_route("*", r"/{path:[\s\S]*}", Proxy(url, client, writer, traffic).handle)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            max_line_size=_HEADER_BYTES,
            max_field_size=_HEADER_BYTES,
        )
        await runner.setup()
        site = web.TCPSite(runner, host, port, backlog=_BACKLOG)
        try:
            await site.start()
        except (OSError, OverflowError) as error:
            finding = f"Cannot listen on {host}, port {port} ({error})."
            raise Refusal(finding, "Choose another --port or --host.") from error
        log.info("Recording %s to %s. Point your clients at %s", url, folder, site.name)
        with showing_status(traffic, url), closing(writer):
            await stopping.wait()
            for number in _STOP_SIGNALS:  # a second one ends it at once
                loop.remove_signal_handler(number)
            await site.stop()
            if in_flight:
                loop.run_in_executor(None, log.info, "Stopping once the requests in flight have ended.")
            while in_flight:  # aiohttp's own wait would no longer read their bodies
                await asyncio.sleep(0.05)
            await runner.cleanup()
