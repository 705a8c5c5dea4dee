"""A stand-in server, whose replies have the fields of vLLM's. A test may replace its handler."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web

CHAT = "/v1/chat/completions"
PROMPT, PIECES = [1, 50, 51, 2, 1, 52], [("O", 60), ("", 61), ("ak", 62), ("", 2)]
ANSWER = [id for _, id in PIECES]


def asking(text="Name a tree.", **more):
    return {"model": "alias", "messages": [{"role": "user", "content": text}], **more}


def event(chunk):
    return f"data: {json.dumps(chunk, separators=(',', ':'), ensure_ascii=False)}\n\n".encode()


def chat_reply(request):
    """`prompt` in the request stands for the ids that a template would give."""
    with_ids = request.get("return_token_ids")
    message = {"role": "assistant", "content": "Oak"}
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": "stop",
        "token_ids": ANSWER if with_ids else None,
    }
    return {
        "model": "tiny",
        "choices": [choice],
        "usage": {"completion_tokens": len(ANSWER)},
        "prompt_token_ids": request.get("prompt", PROMPT) if with_ids else None,
    }


def chat_events(request):
    """As in vLLM, a token that the parser holds back gets a chunk only if ids are asked for."""
    with_ids = request.get("return_token_ids")
    indexes = range(request.get("n", 1))
    for index in indexes:
        choice = {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        yield event({"model": "tiny", "choices": [choice], "prompt_token_ids": PROMPT if with_ids else None})
    for text, id in PIECES:
        reason = "stop" if id == 2 else None
        for index in reversed(indexes):
            choice = {"index": index, "delta": {"content": text} if text else {}, "finish_reason": reason}
            if text or reason or with_ids:
                yield event({"choices": [choice | {"token_ids": [id + index] if with_ids else None}]})
    yield b"data: [DONE]\n\n"


async def streaming(request, events=()):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    for each in events:
        await response.write(each)
    return response


def compact(reply, **options):
    return web.json_response(text=json.dumps(reply, separators=(",", ":")), **options)


async def like_vllm(request):
    body = await request.json()
    return await streaming(request, chat_events(body)) if body.get("stream") else compact(chat_reply(body))


class StandIn:
    def __init__(self):
        self.handler, self.metrics, self.bodies, self.port = like_vllm, "", [], 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def _handle(self, request):
        if request.path == "/metrics":
            return web.Response(text=self.metrics)
        if request.method == "POST":
            self.bodies.append(await request.read())
        return await self.handler(request)

    async def _start(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.01, auto_decompress=False
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    def start(self):
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()


@contextmanager
def standing_in():
    server = StandIn()
    server.start()
    try:
        yield server
    finally:
        server.stop()
