"""Two models take turns in a budget that fits one, and each wakes with its conversation back.

Run it with kvrack and NumPy installed. The models are toys: a token's KV is the token times a
weight.
"""

import numpy as np

import kvrack
from kvrack import elastic

LAYERS, BLOCKS, BLOCK_TOKENS, WIDTH = 2, 1024, 16, 512
TURN_TOKENS = 256


class Engine:
    def __init__(self, name, weight, budget, store):
        self.name, self.weight, self.tokens = name, weight, []
        self.model = elastic.Model(
            budget,
            weights_size=32 << 20,
            layers=LAYERS,
            blocks=BLOCKS,
            block_size=BLOCK_TOKENS * WIDTH * 4,
        )
        # Made once, with no copy: the addresses stay the same through every sleep.
        self.weights = np.frombuffer(self.model.weights, np.float32)
        self.kv = [
            np.frombuffer(layer, np.float32).reshape(BLOCKS, BLOCK_TOKENS, WIDTH)
            for layer in self.model.layers
        ]
        pages = kvrack.Pages(self.kv, block_tokens=BLOCK_TOKENS)
        self.cache = store.cache(name, chunk_tokens=64, pages=pages)

    def wake(self):
        self.model.wake()
        self.weights[:] = self.weight  # A real engine loads its checkpoint here.
        self.blocks = self.model.restore(self.cache, self.tokens)
        return len(self.blocks) * BLOCK_TOKENS

    def extend(self, tokens):
        """Computes the KV of all tokens that have none, and checks that of the others."""
        self.tokens += tokens
        kv = np.reshape(self.tokens, (-1, BLOCK_TOKENS, 1)) * self.weights[:WIDTH]
        known = len(self.blocks)
        self.blocks += self.model.allocate(len(kv) - known)
        table = [int(block) for block in self.blocks]
        for layer in self.kv:
            layer[table[known:]] = kv[known:]
            assert (layer[table] == kv).all()

    def sleep(self):
        self.model.save_and_sleep(self.cache, [(self.tokens, self.blocks)])


def main():
    # 48 MiB, and each model's weights alone take 32.
    budget = elastic.Budget(pages=24)
    with kvrack.open({"tiers": [{"type": "cpu", "capacity": "64MiB"}]}) as store:
        first, second = Engine("first", 2, budget, store), Engine("second", 3, budget, store)
        for engine, other in [(first, second), (second, first)] * 3:
            restored = engine.wake()
            engine.extend(list(range(len(engine.tokens), len(engine.tokens) + TURN_TOKENS)))
            try:
                other.model.wake()
            except kvrack.Error:
                print(f"{engine.name}: {restored} tokens came back, and {other.name} has to wait")
            engine.sleep()
        print(f"both asleep: {budget.used} pages are mapped")


if __name__ == "__main__":
    main()
