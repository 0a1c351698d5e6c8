"""A key names what computed the KV. What kvrack cannot name, it refuses."""

import copy
import pickle

import numpy
import pytest
import torch
import transformers
from rig import refused
from tiny_models import CHUNK, generate, logits, own_cache, prompt, tiny, warm

import kvrack
from kvrack.transformers import PrefixCache


def cache_of(store, model, **options):
    return PrefixCache(store, model, **{"name": "m", "chunk_tokens": CHUNK} | options)


def attention(model):
    return model.model.layers[0].self_attn


def unserved(message):
    return pytest.raises(kvrack.ConfigError, match=f"cannot serve this model: .*{message}")


class Adapted(torch.nn.Module):
    """Like PEFT's layers, it holds several adapters, and an attribute says which one is on."""

    def __init__(self, base):
        super().__init__()
        self.base, self.active = base, ["a"]
        self.deltas = torch.nn.ParameterDict({it: torch.randn_like(base.weight) for it in "ab"})

    def forward(self, hidden):
        return self.base(hidden) + sum(hidden @ self.deltas[it].T for it in self.active)


def _write(model):
    with torch.no_grad():
        attention(model).k_proj.weight[3, 5] += 1


# Torch counts each of these, or it shows in an attribute.
CHANGES = {
    "write": _write,
    "checkpoint": lambda model: model.load_state_dict(tiny(initializer_range=0.1).state_dict()),
    "parameter": lambda model: setattr(
        model.model.norm, "weight", torch.nn.Parameter(model.model.norm.weight * 2)
    ),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "dtype": lambda model: model.float(),
    "attention": lambda model: model.set_attn_implementation("eager"),
    "attribute": lambda model: setattr(attention(model), "scaling", 1.0),
    "config": lambda model: setattr(model.config, "rms_norm_eps", 0.1),
    "activation": lambda model: setattr(
        model.model.layers[0].mlp, "act_fn", torch.nn.ReLU().eval()
    ),
}


@pytest.mark.parametrize("hash_weights", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_misses_and_refuses_its_earlier_cache(ram, change, hash_weights, device):
    model, ids = tiny(device=device), prompt(20, device)
    cache = cache_of(ram, model, hash_weights=hash_weights)
    warm(cache, model, ids)
    earlier = cache.load(ids)
    assert earlier.hit_tokens == 16
    CHANGES[change](model)
    with refused("has changed since this past_key_values was loaded"):
        generate(model, ids, earlier)
    assert [warm(cache, model, ids) for _ in range(2)] == [0, 16]


def test_a_write_that_torch_does_not_count_is_seen(ram, device):
    model, ids = tiny(device=device), prompt(20, device)
    cache, bits = cache_of(ram, model), attention(model).k_proj.weight.data.view(torch.int16)
    warm(cache, model, ids)
    past = cache.load(ids)
    bits[3, 5] ^= 1
    generate(model, ids, past)
    with refused("a weight has changed"):
        cache.save(past)
    assert cache.load(ids).hit_tokens == 0
    bits[3, 5] ^= 1
    assert cache.load(ids).hit_tokens == 16


def test_each_adapter_has_its_own_chunks(ram, device):
    model, ids, own = tiny(device=device), prompt(17, device), {}
    layer = attention(model).v_proj = Adapted(attention(model).v_proj).eval()
    cache = cache_of(ram, model)
    for active in ("a", "b", ""):
        layer.active[:] = active
        assert warm(cache, model, ids[:, :16]) == 0
        own[active] = logits(model, ids, own_cache(model, ids, 16))
    assert not torch.equal(own["a"], own["b"])
    for active, expected in own.items():
        layer.active[:] = active
        past = cache.load(ids)
        assert past.hit_tokens == 16
        assert torch.equal(logits(model, ids, past), expected)


def test_weights_that_torch_does_not_list_are_seen(ram):
    model, hidden, scales = tiny(), torch.nn.Linear(2, 2).eval(), numpy.ones(2)
    attention(model).extras = [hidden, scales]
    cache = cache_of(ram, model)
    for change in (hidden.weight.data.zero_, lambda: scales.fill(2)):
        assert [warm(cache, model, prompt(20), salt=str(change)) for _ in range(2)] == [0, 16]
        change()
        assert cache.load(prompt(20), salt=str(change)).hit_tokens == 0


def test_autocast_revision_and_name_keep_chunks_apart(ram, device):
    model, ids = tiny(device=device, dtype=torch.float32), prompt(20, device)
    cache = cache_of(ram, model)
    warm(cache, model, ids)
    past = cache.load(ids)
    with torch.autocast(device, torch.bfloat16):
        with refused("autocast or precision has changed"):
            generate(model, ids, past)
        assert [warm(cache, model, ids) for _ in range(2)] == [0, 16]
    options = [{}, {"revision": "2"}, {"name": "n"}]
    assert [cache_of(ram, model, **it).load(ids).hit_tokens for it in options] == [16, 0, 0]


def test_copies_of_a_model_share_chunks_wherever_they_came_from(ram):
    for folder in "ab":
        tiny().save_pretrained(folder)
    first, second = map(transformers.AutoModelForCausalLM.from_pretrained, "ab")
    ids, cache = prompt(20), cache_of(ram, first)
    warm(cache, first, ids)
    first(ids, labels=ids, output_hidden_states=True)
    for model in (first, second, copy.deepcopy(first)):
        assert warm(cache_of(ram, model), model, ids) == 16
    unpickled = pickle.loads(pickle.dumps(second))
    assert warm(cache_of(ram, unpickled), unpickled, ids) == 16
    with refused("loaded for another model"):
        generate(second, ids, cache.load(ids))
    with refused("loaded for another model"):
        cache_of(ram, second).save(cache.load(ids))


IDS = prompt(20)
CALLS = {
    "one sequence": {"input_ids": IDS.repeat(2, 1)},
    "no padding": {"attention_mask": (torch.arange(20) > 0).long()[None]},
    "must cover 20 tokens": {"attention_mask": torch.ones(1, 19)},
    "no custom mask": {"attention_mask": torch.ones(1, 1, 20, 20, dtype=torch.bool)},
    "positions must go from 0 to 19": {"position_ids": torch.arange(1, 21)[None]},
    "inputs_embeds may change": {"input_ids": None, "inputs_embeds": torch.zeros(1, 20, 32)},
    "token_type_ids may change": {"token_type_ids": torch.zeros_like(IDS)},
    "is_causal may change": {"is_causal": False},
    "use_cache is off": {"use_cache": False},
    "of type list": {"input_ids": [1, 2, 3]},
    "of type torch.float32": {"input_ids": IDS.float()},
    "no axis for the batch": {"input_ids": IDS[0]},
    r"shape \(1, 0\)": {"input_ids": IDS[:, :0]},
}


@pytest.mark.parametrize("message", CALLS)
def test_a_call_that_its_tokens_do_not_describe_is_refused(ram, message):
    model, inputs = tiny(), {"input_ids": IDS} | CALLS[message]
    cache = cache_of(ram, model)
    with refused(message):
        cache.load(inputs)
    past = cache.load(IDS)
    with refused(message):
        model(**inputs, past_key_values=past)
    assert cache.save(past) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted"),
        ({"prefill_chunk_size": 4}, "prefill_chunk_size"),
    ],
)
def test_generate_is_stopped_where_it_would_misread_a_hit(ram, options, message):
    model = tiny()
    cache = cache_of(ram, model)
    warm(cache, model, IDS)
    with refused(message):
        generate(model, IDS, cache.load(IDS), **options)


def test_a_hit_is_not_used_for_another_prompt_or_given_its_own_tokens_again(ram):
    model = tiny()
    cache = cache_of(ram, model)
    warm(cache, model, IDS)
    with refused("from position 16 of the prompt"):
        generate(model, IDS.flip(1), cache.load(IDS))
    with refused("from position 16 of the prompt"):
        model(IDS, past_key_values=cache.load(IDS))


@torch.no_grad()
def test_a_cache_whose_past_is_unknown_is_not_saved(ram):
    model = tiny()
    cache = cache_of(ram, model)
    warm(cache, model, IDS)
    with refused("does not know what has computed this DynamicCache"):
        cache.save(own_cache(model, IDS, 16))
    for change in (
        lambda past: past.layers[1].keys.zero_(),
        lambda past: setattr(past.layers[0], "values", past.layers[0].values * 2),
        lambda past: model.model(IDS[:, 16:], past_key_values=past),
    ):
        change(past := cache.load(IDS))
        with refused("changed outside a call"):
            cache.save(past)
    with pytest.raises(IndexError):
        model(IDS + 1000, past_key_values=(past := cache.load(IDS[:, :17])))
    with refused("failed midway"):
        cache.save(past)


def _with(change, kind="full"):
    change(model := tiny(kind))
    return model


def _keeps_state(module, hidden):
    module.seen = hidden.sum()
    return hidden


def _forgets_state(model):
    mixer = model.model.layers[0].linear_attn

    def forward(*args, cache_params, **kwargs):
        if (state := cache_params.layers[0].recurrent_states[0]) is not None:
            state.zero_()
        return type(mixer).forward(mixer, *args, cache_params=cache_params, **kwargs)

    mixer.forward = forward


MODELS = {
    "training mode": lambda: tiny().train(),
    'rope type "dynamic"': lambda: tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "not causal": lambda: tiny(is_causal=False),
    "its attention is not causal": lambda: tiny("big_bird", attention_type="original_full"),
    "takes no past_key_values": lambda: tiny("mamba2", num_heads=4, n_groups=1),
    "has an encoder": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1)
    ),
    "forward hook": lambda: _with(lambda it: attention(it).register_forward_hook(print)),
    "offloaded": lambda: _with(lambda it: it.lm_head.to("meta")),
    "state outside its cache": lambda: _with(
        lambda it: setattr(it.model.norm, "forward", _keeps_state.__get__(it.model.norm))
    ),
    "ignores its cached recurrent_states": lambda: _with(_forgets_state, "recurrent"),
}


@pytest.mark.parametrize("message", MODELS)
def test_a_model_that_cannot_be_served_exactly_is_refused(ram, message):
    model = MODELS[message]()
    with unserved(message):
        cache_of(ram, model)


def test_wrong_arguments_are_named(ram):
    model = tiny()
    with refused("store is of type"):
        PrefixCache(model, ram)
    with refused("model is of type str"):
        PrefixCache(ram, "gpt2")
    with refused("chunk_tokens"):
        PrefixCache(ram, model, chunk_tokens=0)
    for salt in (None, b"a", "\ud800"):
        with refused("salt must be a str"):
            cache_of(ram, model).load(IDS, salt=salt)
