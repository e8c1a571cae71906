"""The one rule for what may be stored or logged in the clear. All other text is hashed.

It lists what is known to be harmless, so text from a new source is hashed until it is listed here.
"""

import functools
import hashlib
import re
from collections.abc import Mapping

# Values of our own settings, and of torch's and transformers' enumerated ones.
_CHOICES = re.compile(
    r"|[01]|true|false|on|off|yes|no|none|all|null|absent|unknown|auto|default|inf|nan|cpu|npu|meta"
    r"|(torch\.)?(bool|half|(b?float|u?int|complex)\d{0,3}|float8_e\dm\d[fnuz]*|strided)"
    r"|reduce-overhead|max-autotune|eager|sdpa|flash_attention_\d|(full|sliding)_attention"
    r"|relu[26]?|gelu(_new|_fast|_pytorch_tanh)?|quick_gelu|silu|swish|mish|tanh|sigmoid|softmax"
    r"|linear|dynamic|yarn|longrope|llama3|absolute|greedy|group_limited_greedy|noaux_tc"
    r"|sum|mean|max|min|zeros|constant|reflect|replicate|circular|same|valid|left|right"
    r"|nearest|bilinear|bicubic|highest|high|medium|inductor",
    re.IGNORECASE,
)
# The words that a dict's key may be made of. Any other key may itself be a secret.
_KEY_WORD = re.compile(
    r"|api|attention|base|beta|bias|bits|block|cache|config|dim|dtype|embeddings|enabled?|eps|factor"
    r"|fast|freq|full|group|head|hidden|high|host|ids?|input|key|labels?|layers?|length|limit|local"
    r"|logits|long|low|mask|max|method|min|mode|model|mscale|name|num|original|output|partial"
    r"|password|path|port|position|quant|rope|rotary|scale|scaling|secret|short|size|sliding|slow"
    r"|states?|theta|threshold|tokens?|type|url|user|value|version|weights?|window"
)
_NUMBER = r"[-+]?\d{1,15}(\.\d+)?(e[-+]?\d+)?"  # a longer one is no size
_HASH = r"hash:[0-9a-f]{32}"
# What we write about shapes and ranks, as in "float32[batch, 3] on cpu" and "0 of 2".
_OWN_WORD = re.compile(
    rf"{_NUMBER}|{_HASH}|of|strides|in|format|batch|length|tokens|sequences|s\d{{1,3}}"
    r"|matmul|conv|a|folder"
)
_PUNCTUATION = re.compile(r"[ ,;*()\[\]{}]+")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_CLASS = r"[A-Za-z_][\w.<>]*"
# Fields that may also hold other text, since no user writes it. A user's string is always quoted.
_BY_FIELD = (
    # Versions, and the names that we, vLLM and the device give to things.
    (
        r"python|torch|torch.npu|ascend_graph|transformers|triton(-ascend)?|ascendnpu-ir|(package|program):.+"
        r"|vllm(.ascend)?|cann|driver|chip|platform|cpu\.\w+|device|vendor_kernels"
        r"|compiler|kind|model_class|kv_role|--quantization|vllm\.(quantization|kv_cache_dtype)",
        r"[\w .+:-]*",
    ),
    # A class, a container, a function, a tensor or a path to one of those.
    (
        r"model(\..+)?",
        rf"{_CLASS}( of \d+( [0-9a-f]{{8}})?| [0-9a-f]{{16}} in {_CLASS})?|same as [\w.<>]+"
        rf"|\w+\[[\d, ]*\] strides \[[\d, ]*\] on \w+ as {_CLASS}",
    ),
    (r"(vllm\.|env\.|--).+", r"choice [\w.-]+"),  # one that vLLM enumerates
    (r"vllm\.custom_ops", r"(([+-]\w+|all|none)( |$))+"),
    (r"vllm\.(version|.+\.transformers_version)", r'"\d[\w.+-]*"'),
    (r"file:.+", r"[0-9a-f]{32}"),
)
# A class or a function, a name on the hub, a path, or a URL with neither a login nor a query.
_LABEL = re.compile(rf"<\w+>|[\w.-]+|/.*|[\w.-]+/[^:?]*|\w+://[\w./-]+|{_HASH}|", re.DOTALL)


def hashed(text: str) -> str:
    """With SHA-256, since xxh3 of a short text can be reversed."""
    return f"hash:{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:32]}"


def is_choice(text: str) -> bool:
    return _CHOICES.fullmatch(text) is not None


@functools.lru_cache(maxsize=2**14)
def value(text: str, field: str = "") -> str:
    """The text if it is known to be harmless in this field, and otherwise its hash."""
    if all(map(_is_known_word, _PUNCTUATION.split(text))):
        return text
    is_known = any(re.fullmatch(f, field) and re.fullmatch(v, text) for f, v in _BY_FIELD)
    return text if is_known else hashed(text)


def values(fields: Mapping[str, str]) -> dict[str, str]:
    return {field: value(text, field) for field, text in fields.items()}


@functools.lru_cache(maxsize=2**14)
def key(name: str) -> str:
    """A dict's key as a part of a path."""
    is_known = is_choice(name) or all(map(_KEY_WORD.fullmatch, name.split("_")))
    return name if is_known else f"<{hashed(name)[-16:]}>"


def label(model: str) -> str:
    """The name under which a model's entries are listed."""
    return model if _LABEL.fullmatch(model) else hashed(model)


def message(text: str) -> str:
    """Python's text for some values, with each string in it that may be a secret hashed."""

    def conceal(found: re.Match[str]) -> str:
        string = found[0][1:-1]
        return found[0] if key(string) == string else hashed(found[0])

    return _STRING.sub(conceal, text)


def _is_known_word(word: str) -> bool:
    if _STRING.fullmatch(word):
        return is_choice(word[1:-1])
    return is_choice(word) or _OWN_WORD.fullmatch(word) is not None
