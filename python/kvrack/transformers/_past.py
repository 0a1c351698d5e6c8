"""A `past_key_values` that knows which tokens and which model have computed it.

Two hooks on the model show it every call, so a save need not trust what it is told.
"""

import copy
import inspect
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
import transformers

from kvrack import InputError
from kvrack.transformers._inputs import tokens_of
from kvrack.transformers._layout import Layout, tensors_in
from kvrack.transformers._state import State
from kvrack.transformers._survey import Survey, version


class Identity(NamedTuple):
    """A model as it was at a load."""

    model: Any
    survey: Survey
    fields: dict[str, str]
    layout: Layout
    chunk_tokens: int


@dataclass
class History:
    identity: Identity
    salt: str
    prompt: list[int]
    """What it was loaded for, as far as no crop has taken that back."""
    tokens: list[int]
    states: dict[int, State] = field(default_factory=dict)
    """By length: those taken within the prompt, and the latest one after it."""
    running: list[int] | None = None
    """The tokens of a call that has begun. They stay here if it fails."""
    left: list[tuple[Any, int | None]] = field(default_factory=list)
    """The cache's tensors and their versions, as the latest call left them."""


class Past(transformers.DynamicCache):
    """A `DynamicCache` for one sequence. `PrefixCache.load` makes it."""

    def __init__(self, history: History) -> None:
        super().__init__(config=history.identity.model.config)
        self.hit_tokens = 0
        """How many of its tokens kvrack has supplied."""
        self._history = history
        self.note_tensors()

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """Assisted generation drops the tokens that it has guessed wrongly."""
        history = self.history()
        super().crop(*args, **kwargs)
        length = int(self.get_seq_length())
        del history.tokens[length:]
        history.prompt = history.prompt[:length]
        history.states = {at: state for at, state in history.states.items() if at <= length}
        self.note_tensors()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        history = self.history()
        twin = copy.copy(self)
        twin._history = replace(history, tokens=list(history.tokens), states=dict(history.states))
        others = {name: value for name, value in vars(self).items() if name != "_history"}
        twin.__dict__.update(copy.deepcopy(others, memo))
        twin.note_tensors()
        return twin

    def history(self) -> History:
        """Raises unless the history accounts for all that the cache holds."""
        history, now = self._history, self._tensors()
        if history.running is not None:
            raise InputError("a call with this past_key_values has failed midway; load it again")
        if len(now) != len(history.left) or any(
            a is not b or was != since
            for (a, was), (b, since) in zip(history.left, now, strict=True)
        ):
            raise InputError(
                "this past_key_values was changed outside a call to its model, so kvrack does "
                "not know what it holds; load it again, and call model(...) or model.generate(...)"
            )
        return history

    def note_tensors(self) -> None:
        self._history.left = self._tensors()

    def _tensors(self) -> list[tuple[Any, int | None]]:
        return [(it, version(it)) for layer in self.layers for it in tensors_in(vars(layer))]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, model: Any, inputs: dict[str, Any]) -> None:
        history = self.history()
        identity = history.identity
        if model is not identity.model:
            raise InputError("this past_key_values was loaded for another model")
        if change := Survey(identity.model).difference(identity.survey):
            raise InputError(
                f"{change} has changed since this past_key_values was loaded; load it again"
            )
        start = len(history.tokens)
        tokens = tokens_of(inputs, start, identity.model.config.model_type)
        # generate drops the tokens that the cache holds, so only the later ones can show a mix-up.
        # The prompt's last one may merge with text that is added after it.
        if any(a != b for a, b in zip(tokens, history.prompt[start:-1], strict=False)):
            raise InputError(
                f"these tokens are not those from position {start} of the prompt that this "
                "past_key_values was loaded for; load it for each prompt, and give generate the "
                "whole prompt, but the model itself only the tokens that it does not hold"
            )
        history.running = tokens
        # The model frees each tensor as it replaces it.
        history.left = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self) -> None:
        history = self._history
        length = len(history.tokens) + len(history.running or ())
        if history.running is None or self.get_seq_length() != length:
            raise InputError("the model has not added its tokens to past_key_values")
        history.tokens += history.running
        history.running = None
        self.note_tensors()
        layout = history.identity.layout
        # Assisted generation makes layers keep more than their state, so that it can go back.
        is_plain = not any(getattr(layer, "record_past", False) for layer in self.layers)
        if layout.has_state and is_plain and length % history.identity.chunk_tokens == 0:
            kept = {at: it for at, it in history.states.items() if at <= len(history.prompt)}
            history.states = kept | {length: layout.state(self)}


def watch(model: Any) -> None:
    """The hooks hold nothing, so the model can still be copied and pickled."""
    if _before_call not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_call, with_kwargs=True)
        model.register_forward_hook(_after_call, with_kwargs=True)


def _past_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Past | None:
    return next((it for it in (*args, *kwargs.values()) if isinstance(it, Past)), None)


def _before_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (past := _past_in(args, kwargs)) is not None:
        names = inspect.signature(model.forward).parameters if args else ()
        past._begin(model, dict(zip(names, args, strict=False)) | kwargs)


def _after_call(_model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _output: Any) -> None:
    if (past := _past_in(args, kwargs)) is not None:
        past._end()
