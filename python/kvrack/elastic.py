"""Memory for models that share a host or a GPU: addresses stay fixed while pages come and go."""

from kvrack._native import Block, Budget, Lease, Model, Region, Span, wake

__all__ = ["Block", "Budget", "Lease", "Model", "Region", "Span", "wake"]
