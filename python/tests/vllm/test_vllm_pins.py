"""The commands and a request's hints find the chunks that an engine has stored."""

import json
import subprocess

from engines import CHUNK, prompt
from rig import COMMAND, RAM, until

import kvrack

PROMPT = prompt(1)


def test_commands_and_hints_pin_an_engines_prompts(engine, serve, home):
    server = serve(RAM)
    cached = engine({"socket": str(server.socket), "allow_hints": True}, model="windows first")
    with kvrack.connect(server.socket) as store:

        def run(command, *more):
            [model] = store.status()["by_model"]
            where = ["--socket", server.socket, "--model", model["name"], "--tokens", "-", "--json"]
            line = [*COMMAND, command, *where, *more]
            return json.loads(subprocess.check_output(line, input=json.dumps(PROMPT), text=True))

        def held():
            return [pin["held_tokens"] for pin in store.status()["pins"]]

        cached.ask(PROMPT, salt="a")
        cached.forget()
        hit = cached.ask(PROMPT, salt="a").cached
        assert hit == 3 * CHUNK
        assert run("explain", "--tenant", "a")["namespaces"][0]["hit_tokens"] == hit
        assert run("explain")["namespaces"][0]["miss"]["cause"] == "never_stored"
        assert [row["loaded_tokens"] for row in store.status()["by_tenant"]] == [hit]
        assert run("pin", "--tenant", "a")["pins"][0]["held_tokens"] == hit

        cached.ask(PROMPT, salt="a", params={"kvrack_unpin": True})
        until(lambda: held() == [])
        for refused in ({"kvrack_pin_seconds": "long"}, {"kvrack_pin_seconds": 86_401}):
            cached.ask(prompt(2), params=refused)
        cached.ask(prompt(3), params={"kvrack_pin_seconds": 60, "kvrack_store": False})
        cached.ask(prompt(4), params={"kvrack_pin_seconds": 600})
        until(lambda: held() == [hit])
