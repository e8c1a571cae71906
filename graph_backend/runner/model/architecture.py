"""Which models the runner can serve, and up to what length. The others are refused at start-up."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

from graph_backend._errors import ModelError, SettingError
from graph_backend.runner.model import attention, device_weights, experts, latent
from graph_backend.runner.start.dummy_runs import PROBE_TOKENS, any_token, short_sequence
from graph_backend.runner.start.source import refusing

_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_UNSTATED_LENGTH = 2048
_OTHER_STATE = "it keeps recurrent or other state beside keys and values"


def max_model_len(config: Any, wanted: int | None) -> int:
    limits = {"the model's own limit": getattr(config, "max_position_embeddings", None)}
    # Past these lengths, what a token computes depends on how long its sequence will be.
    limits["the length of its attention chunks"] = getattr(config, "attention_chunk_size", None)
    if getattr(config, "attn_temperature_tuning", False):
        limits["the length at which its attention's temperature changes"] = config.floor_scale
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            length = parameters.get("original_max_position_embeddings")
            limits["the length at which its rotary embedding changes"] = length
    known = {reason: limit for reason, limit in limits.items() if limit and limit > 0}
    for reason, limit in known.items():
        if wanted and wanted > limit:
            raise SettingError(f"max_model_len is {wanted}, over {reason} of {limit}; lower it")
    return wanted or min(known.values(), default=_UNSTATED_LENGTH)


def require_attention_only(config: Any, name: str) -> None:
    """Refuses what its configuration shows to be unservable, before any weight is read."""
    layers = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    with refusing(name):
        if others := ", ".join(sorted(set(layers) - _ATTENTION_LAYERS)):
            raise ModelError(f"{_OTHER_STATE} ({others})")
    require_servable_class(type(config), name)


def require_servable_class(config_class: type, name: str) -> None:
    with refusing(name):
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
        if getattr(kind, "_is_stateful", False):  # a later transformers has only layer_types
            raise ModelError(_OTHER_STATE)
        if not kind.is_backend_compatible():
            raise ModelError("it does not use transformers' attention interface")


class Adapted(NamedTuple):
    probe: attention.Probe
    stock_logits: torch.Tensor  # of `short_sequence`, from the model as transformers loaded it


@torch.no_grad()
def adapt(model: Any, name: str, max_model_len: int, *, for_vendor_graphs: bool) -> Adapted:
    """Switches a model to paged attention, and puts its weights in the form that is served."""
    with refusing(name):
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        for module in model.modules():
            _fix_rope(module)
        _use(model, attention.IMPLEMENTATION, experts.IMPLEMENTATION)
        with device_weights.watching(model) as inputs, latent.watching(model) as latent_layers:
            probe = _first_pass(model, vocabulary)
        if not probe.shapes:
            raise ModelError("it has no attention layer")

        _use(model, "eager", "eager")
        tokens = torch.tensor([short_sequence(vocabulary, max_model_len)], device=model.device)
        stock_logits = model(tokens).logits[0].to(model.dtype)
        _use(model, attention.IMPLEMENTATION, experts.IMPLEMENTATION)

        places = {module: at for at, module in enumerate(probe.modules)}
        for layer in latent_layers:
            inputs.pop(layer.module.kv_b_proj, None)
            if (at := places.get(layer.module)) is not None:
                latent.absorb(layer, probe.shapes[at].heads, *probe.samples[2 * at : 2 * at + 2])
        if for_vendor_graphs:
            device_weights.arrange(model, inputs)
        return Adapted(_first_pass(model, vocabulary) if latent_layers else probe, stock_logits)


def _first_pass(model: Any, vocabulary: int) -> attention.Probe:
    probe, positions = attention.Probe(), torch.arange(PROBE_TOKENS, device=model.device)[None]
    with _stopping_at(model.get_output_embeddings()):
        last_logits(model, any_token(vocabulary, positions), positions, probe)
    return probe


class _ReachedError(Exception):
    pass


@contextlib.contextmanager
def _stopping_at(layer: torch.nn.Module | None) -> Iterator[None]:
    """The output head can be a fifth of a small model, and no attention follows it."""

    def stop(*call: object) -> None:
        raise _ReachedError

    with contextlib.ExitStack() as stack, contextlib.suppress(_ReachedError):
        if layer is not None:
            stack.enter_context(layer.register_forward_pre_hook(stop))
        yield


@torch.no_grad()
def dummy_run(model: Any, max_model_len: int, rows: int, length: int) -> None:
    positions = (torch.arange(length) % max_model_len).to(model.device).repeat(rows, 1)
    last_logits(model, positions * 0, positions, attention.Probe())


def last_logits(
    model: Any, token_ids: torch.Tensor, positions: torch.Tensor, paged: attention.Pass
) -> torch.Tensor:
    return logits(model, token_ids, positions, paged, logits_to_keep=1)[:, -1]


def logits(
    model: Any,
    token_ids: torch.Tensor,
    positions: torch.Tensor,
    paged: attention.Pass,
    **keywords: Any,
) -> torch.Tensor:
    output: torch.Tensor = model(
        input_ids=token_ids,
        position_ids=positions,
        # Without one, transformers looks for packed sequences in the positions.
        attention_mask=torch.ones_like(token_ids, dtype=torch.bool),
        use_cache=False,
        paged=paged,
        **keywords,
    ).logits
    return output


def takes_logits_to_keep(model: Any) -> bool:
    return "logits_to_keep" in inspect.signature(model.forward).parameters


def _use(model: Any, for_attention: str, for_experts: str) -> None:
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(config, "_attn_implementation"):
            config._attn_implementation, config._experts_implementation = for_attention, for_experts


def _fix_rope(module: Any) -> None:
    """Within `max_model_len` these keep their first frequencies, but would test each position."""
    kind = getattr(module, "rope_type", None)
    if isinstance(kind, dict):
        module.rope_type = {
            layer: "default" if each in _LENGTH_DEPENDENT_ROPE else each
            for layer, each in kind.items()
        }
    elif kind in _LENGTH_DEPENDENT_ROPE:
        module.rope_type = "default"
