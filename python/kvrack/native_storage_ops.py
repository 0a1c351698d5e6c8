"""Small, quick parts for those who build on a KV cache. docs/primitives.md describes them."""

from kvrack._native import (
    Bitmap,
    ParallelPatternMatcher,
    PeriodicEventNotifier,
    RangePatternMatcher,
    TTLLock,
    fold,
    unfold,
)

__all__ = [
    "Bitmap",
    "ParallelPatternMatcher",
    "PeriodicEventNotifier",
    "RangePatternMatcher",
    "TTLLock",
    "fold",
    "unfold",
]
