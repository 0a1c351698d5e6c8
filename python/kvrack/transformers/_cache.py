"""Loads a prompt's longest cached prefix as `past_key_values`, and stores what the model adds."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from kvrack import Cache, Hit, InputError, Store
from kvrack._engines import hub_name
from kvrack.transformers import _identity
from kvrack.transformers._inputs import tokens_of
from kvrack.transformers._layout import Layout
from kvrack.transformers._past import History, Identity, Past, watch
from kvrack.transformers._refusals import check_model, refusal, unwrapped
from kvrack.transformers._state import State
from kvrack.transformers._state_store import StateStore
from kvrack.transformers._survey import Survey

# One for each recent set of weights, such as each adapter that a model switches between.
_MOST_LAYOUTS = 16


class PrefixCache:
    """The cached prompts of one model.

    `name` is what `kvrack status` and `kvrack clear --model` call it. With `hash_weights=False`
    the weights are read again only when torch has counted a write to them, which it does not do
    for a write through `.data`.
    """

    def __init__(
        self,
        store: Store,
        model: Any,
        *,
        name: str | None = None,
        revision: str = "",
        chunk_tokens: int = 256,
        hash_weights: bool = True,
    ) -> None:
        if not isinstance(store, Store):
            raise InputError(
                f"store is of type {type(store).__name__}; give kvrack.open() or kvrack.connect()"
            )
        self._store, self._model = store, unwrapped(model)
        self._name = name or hub_name(self._model.name_or_path) or self._model.config.model_type
        self._revision, self._hash_weights = revision, hash_weights
        checked = store.cache(self._name, chunk_tokens=chunk_tokens, revision=revision)
        self._chunk_tokens = checked.chunk_tokens
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._latest: Identity | None = None
        check_model(model)
        self._identify()
        watch(self._model)

    def load(self, inputs: Any, *, salt: str = "") -> Past:
        """The longest cached prefix of a prompt, which on a miss is empty.

        `inputs` is what a tokenizer returns, or its `input_ids`. The last token is never loaded,
        since the model needs one to compute. Prompts with different salts share nothing.

        A model with windows or recurrent layers is also run up to the prompt's last full chunk,
        since its state there cannot be had afterwards.
        """
        if not isinstance(salt, str) or not _is_text(salt):
            raise InputError("salt must be a str that UTF-8 can encode")
        inputs = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
        prompt = tokens_of(inputs, 0, self._model.config.model_type)
        identity = self._identify()
        past = Past(History(identity, salt, prompt, tokens=[]))
        with self._chunks(identity, salt).lookup(prompt[:-1]) as hit:
            seen = hit.tokens
            chunks, state = self._read(hit, identity, salt, prompt)
        past.hit_tokens = len(chunks) * self._chunk_tokens
        if past.hit_tokens:
            history = past.history()
            identity.layout.restore(past, chunks, state)
            history.tokens += prompt[: past.hit_tokens]
            history.states = {past.hit_tokens: state} if state else {}
        del chunks
        past.note_tensors()
        if identity.layout.has_state:
            # Where this prompt leaves an earlier one, the next is likely to leave it too.
            self._compute(past, prompt[:seen])
            self._compute(past, prompt[: len(prompt) - 1 - (len(prompt) - 1) % self._chunk_tokens])
        return past

    def save(self, past: Past) -> int:
        """Stores the full chunks of `past`, and says how many of its tokens a load can now hit."""
        if not isinstance(past, Past):
            raise InputError(
                f"kvrack does not know what has computed this {type(past).__name__}; "
                "give the model a past_key_values from load(), and save that"
            )
        history = past.history()
        identity = history.identity
        if identity.model is not self._model or identity.chunk_tokens != self._chunk_tokens:
            raise InputError("this past_key_values was loaded for another model or chunk size")
        count = len(history.tokens) // self._chunk_tokens
        if not count:
            return 0
        if self._hash_weights and (
            _identity.weights(Survey(self._model)) != identity.fields["weights"]
        ):
            raise InputError("a weight has changed since this past_key_values was loaded")
        chunks = identity.layout.chunks(past, count)
        stored = self._chunks(identity, history.salt).put(history.tokens, chunks)
        if not identity.layout.has_state:
            return stored * self._chunk_tokens
        states = self._states(identity, history.salt)
        names = states.names(history.tokens[: stored * self._chunk_tokens])
        longest = 0
        for length, state in sorted(history.states.items()):
            chunk = length // self._chunk_tokens
            if chunk <= stored and states.put(names[chunk - 1], state):
                longest = length
        return longest

    def _identify(self) -> Identity:
        """The model as it is now."""
        _forget_image_offsets(self._model)
        survey, latest = Survey(self._model), self._latest
        is_same = latest is not None and not survey.difference(latest.survey)
        if latest is not None and is_same and not self._hash_weights:
            return latest
        weights = _identity.weights(survey)
        if latest is not None and is_same and weights == latest.fields["weights"]:
            return latest
        fields = _identity.fields(self._model, survey, weights)
        key = (*fields.values(), *(str(tensor.device) for tensor in survey.tensors()))
        if (layout := self._layouts.get(key)) is None:
            check_model(self._model)
            layout, after = self._learn_layout(survey)
            if after is survey:
                self._layouts = dict([*self._layouts.items(), (key, layout)][-_MOST_LAYOUTS:])
            else:
                survey = after
                fields = _identity.fields(self._model, survey, _identity.weights(survey))
        self._latest = Identity(self._model, survey, fields, layout, self._chunk_tokens)
        return self._latest

    def _learn_layout(self, survey: Survey) -> tuple[Layout, Survey]:
        """A model may set itself up in its first call, but no later call may change it."""
        for _ in range(2):
            layout, after = Layout(self._model, self._chunk_tokens), Survey(self._model)
            if not (change := after.difference(survey)):
                return layout, survey
            survey = after
        raise refusal(f"{change} changes with each call, so it keeps state outside its cache")

    def _chunks(self, identity: Identity, salt: str) -> Cache:
        fields = identity.fields
        return self._store.cache(
            self._name,
            chunk_tokens=self._chunk_tokens,
            revision=f"weights {fields['weights']}, config {fields['config']}, {self._revision}",
            dtype=fields["dtype"],
            layout=f"{identity.layout.name}, {fields['attention']}, {fields['engine']}",
            salt=salt,
        )

    def _states(self, identity: Identity, salt: str) -> StateStore:
        own = {"revision": self._revision, "layout": f"state of {identity.layout.name}"}
        return StateStore(self._store, self._name, salt, self._chunk_tokens, identity.fields | own)

    def _read(
        self, hit: Hit, identity: Identity, salt: str, prompt: list[int]
    ) -> tuple[Any, State | None]:
        """The chunks of the longest prefix that has all it needs, and the state at its end."""
        layout = identity.layout
        if not layout.has_state:
            chunks = layout.empty_chunks(hit.chunks)
            return chunks[: hit.read_into(chunks) if hit.chunks else 0], None
        states = self._states(identity, salt)
        names = states.names(prompt[: hit.tokens])
        chunks = None
        for count in range(hit.chunks, 0, -1):
            if chunks is not None and len(chunks) < count:
                continue
            if (state := states.get(names[count - 1])) is None:
                continue
            if chunks is None:
                chunks = layout.empty_chunks(count)
                chunks = chunks[: hit.read_into(chunks)]
            if len(chunks) >= count:
                return chunks[:count], state
        return layout.empty_chunks(0), None

    def _compute(self, past: Past, tokens: list[int]) -> None:
        """Runs the model on those of `tokens` that `past` does not hold yet."""
        if rest := tokens[past.get_seq_length() :]:
            ids = torch.tensor([rest], device=self._model.device)
            can_skip = "logits_to_keep" in inspect.signature(self._model.forward).parameters
            options = {"logits_to_keep": 1} if can_skip else {}
            with torch.no_grad():
                self._model(input_ids=ids, past_key_values=past, use_cache=True, **options)


def _is_text(salt: str) -> bool:
    return salt.encode(errors="replace").decode() == salt


def _forget_image_offsets(model: Any) -> None:
    """Qwen's vision models would add the last request's offset to the positions after a hit."""
    for module in model.modules():
        if "rope_deltas" in vars(module):
            module.rope_deltas = None
