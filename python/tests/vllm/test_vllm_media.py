"""An image is known by its content, whatever its client calls it."""

import inside
import numpy as np
import pytest
from engines import CHUNK, prompt
from rig import RAM

VISION = {"model": "vision", "skip_tokenizer_init": False}
# The image lies in the second chunk.
BEFORE, AFTER = ([2 + token % 1000 for token in prompt(*part)] for part in [(1, 300), (2, 500)])


def ask(seed, uuid=None):
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype=np.uint8)
    before, after = (" ".join(f"w{token}" for token in part) for part in (BEFORE, AFTER))
    request = {
        "prompt": f"{before} <image> {after}",
        "multi_modal_data": {"image": Image.fromarray(pixels)},
    }
    request |= {"multi_modal_uuids": {"image": [uuid]}} if uuid else {}
    [output] = inside.llm.generate(request, inside.greedy(), use_tqdm=False)
    return inside.answer_of(output)


def forget_images():
    inside.llm.reset_mm_cache()
    inside.vllm_core().reset_encoder_cache()


@pytest.mark.newest
def test_an_image_hits_by_default_and_another_under_its_uuid_does_not(engine, serve):
    server = serve(RAM)
    first = engine(server, **VISION)
    first.run(ask, 1, "cat")
    own = first.run(ask, 1, "cat")
    assert own.cached == 3 * CHUNK
    first.close()

    second = engine(server, **VISION)
    assert second.run(ask, 1) == own
    second.forget()
    assert second.run(ask, 2, "cat").cached == CHUNK

    # vLLM takes the KV of image 3 for image 4. That must not be stored as image 4's.
    second.run(ask, 3, "dog")
    second.run(forget_images)
    second.run(ask, 4, "dog")
    second.forget()
    second.run(forget_images)
    assert second.run(ask, 4).cached == CHUNK

    # Now that vLLM has forgotten both, the uuid is free again.
    assert second.run(ask, 4, "dog").cached == 3 * CHUNK


def test_with_cache_media_off_a_prompt_is_cached_up_to_its_image(engine, serve):
    cached = engine({"socket": str(serve(RAM).socket), "cache_media": False}, **VISION)
    cached.run(ask, 1)
    cached.forget()
    assert cached.run(ask, 1).cached == CHUNK
