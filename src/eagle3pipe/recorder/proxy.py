"""The HTTP side: every request goes to the server, and its reply back, as soon as each byte arrives."""

import asyncio
from collections.abc import Mapping

import aiohttp
from aiohttp import web
from yarl import URL

from eagle3pipe.recorder.status import Traffic
from eagle3pipe.recorder.tap import ID_OPTIONS, Tap
from eagle3pipe.recorder.writer import RowWriter

# These describe one connection, so each side writes its own.
_CONNECTION_HEADERS = {"connection", "keep-alive", "transfer-encoding", "te", "upgrade", "host", "expect"}
_BAD_REQUEST = (400, 422)
_EVENT_STREAM = "text/event-stream"

WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class Proxy:
    def __init__(self, url: str, client: aiohttp.ClientSession, writer: RowWriter, traffic: Traffic) -> None:
        self._url = url
        self._client = client
        self._writer = writer
        self._traffic = traffic
        self._refused: dict[tuple[str, bool], set[str]] = {}  # options, by the kind of request

    async def handle(self, request: web.Request) -> web.StreamResponse:
        tap = None
        if_no_row = "the client hung up"  # then aiohttp cancels this task, which closes the server's side
        try:
            if request.headers.get("Upgrade", "").lower() == "websocket":
                return await self._tunnel(request)
            body = await request.content.read()
            if request.method == "POST" and request.path in ID_OPTIONS:
                tap = Tap(request.path, body, request.headers)
                self._traffic.requests += 1
            upstream = await (self._ask_for_ids(request, tap) if tap else self._send(request, body, {}))
            succeeded = upstream.status == 200
            async with upstream:
                response = await self._relay(request, upstream, tap if succeeded else None)
            if_no_row = "the reply lacked its end or its ids" if succeeded else "the server gave an error"
            return response
        except aiohttp.ClientError as error:
            if_no_row = "the server did not answer"
            message = f"eagle3pipe record got no reply from the server ({type(error).__name__})."
            return web.json_response({"error": {"message": message, "type": "bad_gateway"}}, status=502)
        finally:
            if tap:
                self._record(tap, if_no_row)

    def _address(self, request: web.Request) -> URL:
        return URL(self._url + request.rel_url.raw_path_qs, encoded=True)

    async def _send(self, request: web.Request, body: bytes, own: dict[str, str]) -> aiohttp.ClientResponse:
        """Send the client's request with this body, and with our `own` headers in place of its ones."""
        headers = [*_forwarded(request.headers, "content-length", *own), *own.items()]
        address = self._address(request)
        return await self._client.request(
            request.method, address, headers=headers, data=body or None, allow_redirects=False
        )

    async def _ask_for_ids(self, request: web.Request, tap: Tap) -> aiohttp.ClientResponse:
        """If the server refuses the request, take our options back: those that it names, or else all.

        So an error that reaches the client is the one that its own request gets.
        """
        tap.take_back(self._refused.get(tap.kind, set()))
        while True:
            upstream = await self._send(request, tap.request_body(), {"accept-encoding": "identity"})
            if upstream.status not in _BAD_REQUEST or not tap.added:
                return upstream
            async with upstream:
                error = await upstream.read()
            named = {option for option in tap.added if option.encode() in error}
            tap.take_back(named or set(tap.added))

    async def _relay(
        self, request: web.Request, upstream: aiohttp.ClientResponse, tap: Tap | None
    ) -> web.StreamResponse:
        headers = _forwarded(upstream.headers, "content-length") if tap else _forwarded(upstream.headers)
        if tap and upstream.content_type != _EVENT_STREAM:
            return web.Response(body=tap.pass_body(await upstream.read()), headers=headers)
        response = web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=headers)
        if response.headers.get("Location", "").startswith(f"{self._url}/"):  # keep the client on our side
            response.headers["Location"] = response.headers["Location"].removeprefix(self._url)
        try:
            await response.prepare(request)
            async for data in upstream.content.iter_any():
                await response.write(tap.pass_events(data) if tap else data)
            if tap:
                await response.write(tap.unfinished_line)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.close()  # without the closing chunk, so the client sees the break too
        return response

    def _record(self, tap: Tap, if_no_row: str) -> None:
        try:
            rows = tap.rows()
        except Exception:
            self._traffic.drop("the request or its reply could not be read")
            return
        if not rows:
            self._traffic.drop(if_no_row)
            return
        self._writer.submit(rows)
        # Without ids, another server may have taken this one's place, so all options are tried again.
        self._refused[tap.kind] = tap.refused if "token_ids" in rows[0] else set()

    async def _tunnel(self, request: web.Request) -> web.StreamResponse:
        """Pass a WebSocket through, as vLLM's /v1/realtime is."""
        handshake = [f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol")]
        offered = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
        headers = _forwarded(request.headers, *handshake)
        try:
            upstream = await self._client.ws_connect(
                self._address(request), headers=headers, protocols=offered, max_msg_size=0
            )
        except aiohttp.WSServerHandshakeError as error:
            return web.Response(status=error.status)
        async with upstream:
            client = web.WebSocketResponse(protocols=[upstream.protocol or ""], max_msg_size=0)
            await client.prepare(request)
            await asyncio.gather(_pump(client, upstream), _pump(upstream, client), return_exceptions=True)
        return client


async def _pump(source: WebSocket, sink: WebSocket) -> None:
    async for message in source:
        if message.type == aiohttp.WSMsgType.TEXT:
            await sink.send_str(message.data)
        elif message.type == aiohttp.WSMsgType.BINARY:
            await sink.send_bytes(message.data)
    await sink.close(code=source.close_code or aiohttp.WSCloseCode.OK)


def _forwarded(headers: Mapping[str, str], *left_out: str) -> list[tuple[str, str]]:
    skipped = {*_CONNECTION_HEADERS, *left_out}
    return [(name, value) for name, value in headers.items() if name.lower() not in skipped]
