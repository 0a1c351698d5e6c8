"""Sends one long chat to the vLLM server on this host, and says how much of it was cached.

    python examples/vllm/ask.py [URL]

It waits for a server that is still starting. vLLM reports cached tokens only with
`--enable-prompt-tokens-details`.
"""

import json
import sys
import time
import urllib.error
import urllib.request
from typing import Any

NOTES = "\n".join(f"Locker {number} holds {number * 37 % 101} coins." for number in range(1, 100))
CHAT = {
    "messages": [{"role": "user", "content": f"{NOTES}\nWhat do the lockers hold?"}],
    "max_tokens": 16,
    "temperature": 0,
}
START_SECONDS = 900


def send(url: str) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(CHAT).encode(), headers
    )
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            with urllib.request.urlopen(request) as response:
                return json.load(response)
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError) or time.monotonic() > deadline:
                sys.exit(f"{url} gave no answer: {error}")
            time.sleep(1)


def main() -> None:
    url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
    print(f"Waiting for vLLM at {url}. If that takes minutes, see its log.", flush=True)
    reply = send(url)
    usage = reply["usage"]
    cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    print(f"Answer: {reply['choices'][0]['message']['content']!r}")
    print(f"{cached} of {usage['prompt_tokens']} prompt tokens were cached")


if __name__ == "__main__":
    main()
