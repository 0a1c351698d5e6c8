"""Asks SmolLM2 the same long question cold, and then warm from kvrack.

    python examples/vllm/cold_and_warm.py

It needs vLLM for the CPU, and kvrack. The connector joins the default server, or starts one. That
server has a disk tier, so when you run this again, the first answer is warm too.
The two answers may differ in a word: in bf16 any hit can do that, also in vLLM's own prefix cache.
"""

import time

from vllm import LLM, SamplingParams

KVRACK = {"kv_connector": "KvrackConnector", "kv_role": "kv_both"}
NOTES = "\n".join(f"Locker {number} holds {number * 37 % 101} coins." for number in range(1, 200))
QUESTION = [{"role": "user", "content": f"{NOTES}\nWhat do the lockers hold?"}]


def ask(llm: LLM, label: str) -> None:
    started = time.perf_counter()
    [output] = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    seconds = time.perf_counter() - started
    cached, tokens = output.num_cached_tokens, len(output.prompt_token_ids)
    print(
        f"{label}: {seconds:.2f} s, {cached} of {tokens} tokens cached: {output.outputs[0].text!r}"
    )


def main() -> None:
    llm = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        kv_transfer_config=KVRACK,
        # Without vLLM's own cache, every hit is kvrack's.
        enable_prefix_caching=False,
        enforce_eager=True,
        max_model_len=4096,
        kv_cache_memory_bytes=512 << 20,
    )
    ask(llm, "first")
    ask(llm, "second")


if __name__ == "__main__":
    main()
