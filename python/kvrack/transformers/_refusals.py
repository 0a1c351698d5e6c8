"""The models whose KV is not a function of the tokens before it, or that kvrack cannot follow."""

import inspect
import json
from typing import Any

import transformers

from kvrack import ConfigError, InputError
from kvrack._engines import SCALED_ROPES


def refusal(reason: str) -> ConfigError:
    return ConfigError(f"kvrack cannot serve this model: {reason}")


def unwrapped(model: Any) -> Any:
    """The model of transformers inside PEFT's wrapper, or `model` itself."""
    inner = model.get_base_model() if _is_peft(model) else model
    if not isinstance(inner, transformers.PreTrainedModel):
        raise InputError(
            f"model is of type {type(inner).__name__}; give a model of transformers or a PeftModel"
        )
    return inner


def check_model(model: Any) -> None:
    inner = unwrapped(model)
    name, config = type(inner).__name__, inner.config.get_text_config(decoder=True)
    if inner.config.is_encoder_decoder:
        raise refusal(f"{name} has an encoder, whose output for a token depends on the later ones")
    if "past_key_values" not in inspect.signature(inner.forward).parameters:
        raise refusal(f"{name} takes no past_key_values")
    if not _is_causal(inner, config):
        raise refusal(f"the attention of {name} is not causal, so KV depends on later tokens")
    if getattr(inner, "_tp_size", None) or getattr(inner, "_device_mesh", None) is not None:
        raise refusal("it is split over several processes, which would not agree on a hit")
    if config.model_type == "moshi":
        raise refusal("its mask ignores its window, so KV depends on how a prompt is split")
    rope = json.dumps(getattr(config, "rope_parameters", None), default=repr)
    for kind in SCALED_ROPES:
        if kind in rope:
            raise refusal(f"with the rope type {kind}, KV depends on the length of the sequence")
    for adapter, settings in getattr(model, "peft_config", {}).items():
        if settings.peft_type != "LORA" or getattr(settings, "alora_invocation_tokens", None):
            raise refusal(f"the adapter {adapter!r} is not a plain LoRA; merge it into the weights")


def _is_peft(model: Any) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def _is_causal(model: Any, config: Any) -> bool:
    if getattr(config, "is_causal", True) is False or getattr(config, "prefix_lm", False):
        return False
    # The value "vision" concerns only images.
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return False
    flags = [vars(module).get("is_causal") for module in model.get_decoder().modules()]
    return True in flags or False not in flags
