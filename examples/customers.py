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
lines = sys.stdin.readlines()
with ThreadPoolExecutor(16) as pool:
    for batch in (lines[:1], lines[1:]):  # the first one alone, so that the recording begins with it
        list(pool.map(ask, batch))
print(f"{len(lines)} customers got their answers.")
