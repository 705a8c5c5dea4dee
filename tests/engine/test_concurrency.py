import asyncio
import resource
import socket
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from eagle3pipe.engine.client import Client
from eagle3pipe.engine.concurrency import ServerLoad, adaptive_limit, lacks_prefills


def metrics(running, waiting, cache=100_000, engine=0, generated=500):
    """As vLLM writes them."""
    labels = f'engine="{engine}",model_name="target"'
    return f"""# HELP vllm:num_requests_running Number of requests in model execution batches.
vllm:num_requests_running{{{labels}}} {running:.1f}
vllm:num_requests_waiting{{{labels}}} {waiting:.1f}
vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}} {waiting:.1f}
vllm:generation_tokens_total{{{labels}}} {generated:.1f}
vllm:cache_config_info{{block_size="16",engine="{engine}",kv_cache_size_tokens="{cache}"}} 1.0
"""


def test_data_parallel_engines_add_up():
    assert ServerLoad.of(metrics(3, 1) + metrics(4, 2, engine=1)) == ServerLoad(200_000, 7, 3)


@pytest.mark.parametrize(
    "text", ["", "{}", metrics(1, 1, cache=None), metrics(1, 1).replace("kv_cache", "x")]
)
def test_a_server_that_names_no_cache_has_no_load(text):
    assert ServerLoad.of(text) is None


@pytest.mark.parametrize(("holds", "longest"), [(3, 32768), (25, 4096), (110, 4096), (256, 4096), (256, 128)])
def test_the_requests_settle_at_a_full_cache_and_a_short_queue(holds, longest):
    flying = 0
    for _ in range(10):
        running = min(flying, holds)
        flying = ServerLoad(100_000, running, flying - running).concurrency(flying, longest)
    assert holds < flying <= 1.5 * holds + 2


def test_the_queue_shrinks_when_the_requests_grow():
    assert ServerLoad(100_000, 30, 270).concurrency(300, 4096) == 47


def test_figures_that_stand_still_do_not_flood_the_server():
    flying, stale = 100, ServerLoad(100_000, 100, 0)
    for _ in range(1000):
        flying = stale.concurrency(flying, 4096)
    assert flying < 500


@pytest.mark.parametrize(
    ("length", "servers", "sent"), [(20, 1, 256), (320, 1, 103), (320, 2, 205), (30_000, 1, 2)]
)
def test_prefills_are_bounded_by_their_tokens_and_their_number(length, servers, sent):
    assert lacks_prefills([length] * (sent - 1), servers) and not lacks_prefills([length] * sent, servers)


@contextmanager
def serving(replies):
    """Each is a status and a text, and the last is repeated."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, text = replies.pop(0) if len(replies) > 1 else replies[0]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_each_server_is_followed_through_errors_until_it_is_lost(monkeypatch):
    monkeypatch.setattr("eagle3pipe.engine.concurrency._POLL_SECONDS", 0.01)

    async def limits(*urls):
        async with Client(urls[0], None, 5) as telling, Client(urls[1], None, 5) as silent:
            in_flight = {telling: 0, silent: 0}
            async with adaptive_limit(in_flight, None, 4096, tokens.append) as limit, asyncio.timeout(20):
                assert limit() == 24 + 64
                in_flight[telling] = 100
                while limit() != 152 + 64:
                    await asyncio.sleep(0.01)
                del in_flight[telling]
                assert limit() == 64
            assert tokens == [40]
            async with adaptive_limit({telling: 0, silent: 0}, 5, 4096, tokens.append) as limit:
                replies[0] = 200, metrics(100, 0, generated=547)
                async with asyncio.timeout(20):
                    while tokens != [40, 7]:
                        await asyncio.sleep(0.01)
                assert limit() == 10

    tokens, replies = [], [(200, metrics(0, 0)), (503, ""), (200, metrics(100, 0, generated=540))]
    with serving(replies) as telling, serving([(404, "")]) as silent:
        asyncio.run(limits(telling, silent))


def test_more_sockets_can_be_opened_than_the_usual_limit_allows():
    async def opened():
        async with adaptive_limit({}, None, 4096, print):
            with ExitStack() as stack:
                return len([stack.enter_context(socket.socket()) for _ in range(600)])

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        assert asyncio.run(opened()) == 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
