"""A LoRA adapter is known by the tensors that compute its KV."""

import shutil

import inside
import pytest
from engines import CHUNK, prompt
from rig import RAM

PROMPT, OTHER = prompt(1), prompt(2)
LORA = {"enable_lora": True, "max_lora_rank": 8}


def remove(number):
    inside.llm.llm_engine.remove_lora(number)


def replace_files(source, folder):
    shutil.rmtree(folder)
    shutil.copytree(source, folder)


@pytest.mark.newest
def test_an_adapter_hits_by_its_content_from_its_first_request(engine, serve, models, home):
    server = serve(RAM)
    first = engine(server, **LORA)
    base = first.ask(PROMPT)
    first.finish_saves()
    cold = first.ask(PROMPT, adapter=(1, models / "adapter-a"))
    assert cold.cached == 0 and cold.logprobs != base.logprobs
    own = first.ask(PROMPT, adapter=(1, models / "adapter-a"))
    first.close()

    second, copy = engine(server, **LORA), shutil.copytree(models / "adapter-a", home / "copy")
    assert second.ask(PROMPT, adapter=(2, copy)) == own
    assert second.ask(PROMPT, adapter=(3, models / "adapter-b")).cached == 0


def test_files_that_change_count_only_once_vllm_reads_them(engine, serve, models, home):
    cached = engine(serve(RAM), **LORA)
    folder = shutil.copytree(models / "adapter-a", home / "adapter")

    def ask(asked=PROMPT, **options):
        return cached.ask(asked, adapter=(1, folder), **options)

    ask()
    old = ask()
    replace_files(models / "adapter-b", folder)
    cached.forget()
    assert ask() == old

    # vLLM's own cache still has the old KV under this name and path.
    cached.run(remove, 1)
    ask(PROMPT + OTHER)
    assert "adapter 1' have changed" in cached.logged()[-1]
    cached.forget()
    assert ask().cached == 0
    new = ask()
    cached.forget()
    assert ask() == new != old

    # There is room for one adapter, so another one makes vLLM read these files again.
    replace_files(models / "adapter-a", folder)
    cached.ask(OTHER, adapter=(2, models / "adapter-b"))
    cached.forget()
    assert ask() == old

    replace_files(models / "adapter-b", folder)
    cached.forget()
    assert ask(is_inplace=True).cached == 0
    ask(PROMPT + OTHER)
    cached.forget()
    assert ask() == new
    cached.forget()
    assert ask(PROMPT + OTHER).cached == 3 * CHUNK
