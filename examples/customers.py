"""The guide's customers: head examples/requests.jsonl | python examples/customers.py URL

Sends the request of each line to the server at URL, as soon as that is up.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

client = httpx.Client(base_url=sys.argv[1], timeout=600, trust_env=False)


def wait_for_server() -> None:
    for _ in range(300):
        try:
            client.get("/health").raise_for_status()
            return
        except httpx.HTTPError:
            time.sleep(1)
    sys.exit(f"No server answers at {client.base_url}.")


def ask(line: str) -> None:
    request = json.loads(line)["request"] | {"temperature": 0}
    client.post("/v1/chat/completions", json=request).raise_for_status()


wait_for_server()
with ThreadPoolExecutor(16) as pool:
    answered = list(pool.map(ask, sys.stdin))
print(f"{len(answered)} customers got their answers.")
