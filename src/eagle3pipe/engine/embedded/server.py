"""The subset of vLLM's HTTP protocol that our client uses, in front of the batcher."""

import argparse
import hmac
import json
import os
import random
import select
import threading
import traceback
import uuid
from contextlib import suppress
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from eagle3pipe.engine.embedded.batcher import Batcher, Generation, load_model
from eagle3pipe.engine.metrics import GENERATED_TOKENS
from eagle3pipe.system.cores import usable_cores


class EmbeddedServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__((options.host, options.port), Handler, bind_and_activate=False)
        self.server_bind()  # holds the port during the load, and refuses connections until it is over
        self.options = options
        self.key = os.environ.get("VLLM_API_KEY")
        model = load_model(options.model, options.trust_remote_code)
        self.batcher = Batcher(model, options.layer_ids)
        self.server_activate()

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(
            self.options.model, trust_remote_code=self.options.trust_remote_code
        )


class Handler(BaseHTTPRequestHandler):
    server: EmbeddedServer

    def do_GET(self) -> None:
        self._answer({})

    def do_POST(self) -> None:
        try:
            self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        except (ValueError, KeyError, TypeError) as error:
            self._send(400, {"error": repr(error)})
        except Exception as error:
            traceback.print_exc()  # a reply's text stays out of the run's log
            self._send(500, {"error": repr(error)})
            raise

    def _answer(self, body: dict[str, Any]) -> None:
        key = self.server.key
        given = self.headers.get("Authorization", "")
        if self.path == "/health":
            self._send(200, {})
        elif key and not hmac.compare_digest(given.encode(), f"Bearer {key}".encode()):
            self._send(401, {"error": "wrong key; set VLLM_API_KEY"})
        elif self.path == "/metrics":
            self._send(200, f"{GENERATED_TOKENS} {self.server.batcher.generated}\n")
        elif self.path == "/v1/models":
            self._send(200, {"data": [{"id": "target", "root": self.server.options.model}]})
        elif (self.command, self.path) == ("POST", "/tokenize"):
            special = body.get("add_special_tokens", True)
            tokens = self.server.tokenizer.encode(body["prompt"], add_special_tokens=special)
            self._send(200, {"tokens": tokens})
        elif (self.command, self.path) == ("POST", "/v1/completions"):
            self._complete(self._parse(body), "kv_transfer_params" in body)
        else:
            self._send(404, {"error": f"no route {self.path}"})

    def _parse(self, body: dict[str, Any]) -> Generation:
        """Refuses what the model would fail on, since that would end all requests in the batch."""
        generation = Generation(
            [int(token) for token in body["prompt"]],
            int(body["max_tokens"]),
            float(body.get("temperature", 0)),
            float(body.get("top_p", 1)),
            int(body.get("seed", random.getrandbits(31))),
            frozenset(body.get("stop_token_ids", ())),
            int(body.get("logprobs") or 0),
        )
        config = self.server.batcher.config
        if not generation.prompt or not all(0 <= token < config.vocab_size for token in generation.prompt):
            raise ValueError(f"the prompt must hold token ids below {config.vocab_size}")
        if not 0 < generation.max_tokens <= config.max_position_embeddings - len(generation.prompt):
            raise ValueError(f"prompt and answer must fit in {config.max_position_embeddings} tokens")
        if not (generation.temperature >= 0 and generation.top_p > 0):
            raise ValueError("temperature and top_p must be positive")
        if not 0 <= generation.candidates <= config.vocab_size:
            raise ValueError(f"logprobs must be from 0 to {config.vocab_size}")
        return generation

    def _complete(self, generation: Generation, with_states: bool) -> None:
        self.server.batcher.inbox.put(generation)
        connection = select.poll()
        connection.register(self.connection, select.POLLIN)
        while not generation.done.wait(1):
            if connection.poll(0):  # the client has hung up
                generation.abandoned = True
                return
        named = [{f"token_id:{id}": value for id, value in each.items()} for each in generation.logprobs]
        choice = {
            "token_ids": generation.answer,
            "finish_reason": "stop" if generation.stopped else "length",
            "logprobs": {"top_logprobs": named} if named else None,
        }
        reply: dict[str, Any] = {"choices": [choice]}
        if with_states:
            reply["kv_transfer_params"] = {"hidden_states_path": str(self._save_states(generation))}
        self._send(200, reply)

    def _save_states(self, generation: Generation) -> Path:
        path = Path(self.server.options.handover, f"cmpl-{uuid.uuid4().hex}.safetensors")
        path.parent.mkdir(parents=True, exist_ok=True)
        tokens = torch.tensor(generation.prompt + generation.answer[:-1])
        save_file({"hidden_states": torch.cat(generation.states), "token_ids": tokens}, path)
        return path

    def _send(self, status: int, content: dict[str, Any] | str) -> None:
        is_text = isinstance(content, str)
        body = (str(content) if is_text else json.dumps(content)).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "text/plain" if is_text else "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each request would bury the errors."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--layer-ids", type=int, nargs="+", required=True)
    parser.add_argument("--handover", required=True)
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    if not os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))  # torch ignores a CPU quota
    server = EmbeddedServer(parser.parse_args())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"eagle3pipe: the model is loaded on {server.batcher.device}.")
    while True:
        server.batcher.step()


if __name__ == "__main__":
    main()
