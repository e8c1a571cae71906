"""Attributes that stay out of the key. Each exemption names a class, and gives its reason."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import FunctionType

ALL = "*"
# What `functools.wraps` and its like leave on a wrapper.
_METADATA = frozenset({"__doc__", "__annotations__", "__signature__", "__type_params__"})


@dataclass(frozen=True)
class Exemption:
    """The attribute still counts where a trace names it or looks it up, unless `even_if_named`."""

    owner: str  # a class or a base of it, as module.Class; * is a wildcard
    attributes: str  # parted by spaces; or ALL
    reason: str
    even_if_named: bool = False


_MODULE = "torch.nn.modules.module.Module"
_MODEL = "transformers.modeling_utils.PreTrainedModel"
_CONFIG = "transformers.configuration_utils.PreTrainedConfig"

EXEMPTIONS = (
    Exemption("logging.Logger", ALL, "Its level counts where it is asked for", even_if_named=True),
    Exemption("logging.Logger", "level disabled", "They change no result, unless they are read"),
    Exemption("logging.LoggerAdapter", ALL, "As for a logger", even_if_named=True),
    Exemption("os._Environ", ALL, "Each variable that is read counts", even_if_named=True),
    Exemption("enum.Enum", "_value2member_map_", "A cache that fills as flags are combined"),
    Exemption("builtins.object", "_abc_impl", "isinstance's own cache", even_if_named=True),
    Exemption(
        _MODULE,
        "__init__ __setstate__ ___needs_generation_tag_patch _is_torch_compile",
        "Dynamo sets them when it is first used",
        even_if_named=True,
    ),
    Exemption(
        "torch.Tensor",
        "_dynamo_static_input_type _is_hf_initialized",
        "Marks that Dynamo and transformers' loader leave",
    ),
    Exemption(
        "graph_backend.graphs.captured.Captured",
        "_server forward",
        "Inside a trace, it only calls its model",
        even_if_named=True,
    ),
    Exemption(_MODULE, "_is_hf_initialized", "Tells how transformers loaded the weights"),
    Exemption(_MODEL, "name_or_path _weight_conversions", "Where the checkpoint came from"),
    Exemption(_MODEL, "generation_config", "Differs between a model and its fine-tunes"),
    Exemption(
        _CONFIG,
        "name_or_path _name_or_path _commit_hash transformers_version transformers.js_config",
        "Where the checkpoint came from, and what saved it",
    ),
    Exemption(
        _CONFIG,
        "architectures bos_token_id eos_token_id",
        "Differ between a model and its fine-tunes",
    ),
)

# Globals whose content stays out, as module:name.
EXEMPT_GLOBALS = (
    # It grows with every model that is made, and only repeats what each one's class has.
    "transformers.utils.output_capturing:_CAN_RECORD_REGISTRY",
)


def for_class(kind: type, exemptions: Sequence[Exemption]) -> dict[str, Exemption]:
    """Returns the exemptions that apply to a class and its instances, by attribute."""
    owners = tuple(exemption.owner for exemption in exemptions)
    bases = (f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)
    matching = [exemptions[index] for base in bases for index in _matching(base, owners)]
    return {name: exemption for exemption in matching for name in exemption.attributes.split()}


def is_deferred(exempt: Mapping[str, Exemption], name: str, value: object) -> bool:
    """Tells whether an attribute counts only where a trace names it."""
    return name in exempt or (name in _METADATA and not is_method(value))


def is_method(value: object) -> bool:
    return isinstance(value, FunctionType | staticmethod | classmethod | property) or (
        callable(value) and not isinstance(value, type)
    )


@functools.cache
def _matching(class_name: str, owners: tuple[str, ...]) -> list[int]:
    return [
        index
        for index, owner in enumerate(owners)
        if class_name == owner or ("*" in owner and fnmatchcase(class_name, owner))
    ]
