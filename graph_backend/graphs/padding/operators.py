"""The dimensions along which each operator combines or moves its inputs' elements."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.kernels import attention
from graph_backend.kernels.library import KERNELS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPES = _names("view _unsafe_view reshape")
FACTORIES = _names(
    "empty zeros ones full rand randn randint empty_strided new_empty new_zeros new_ones new_full "
    "new_empty_strided arange eye"
)
# An element keeps its index along every dimension, although dimensions may change places.
REARRANGEMENTS = _names(
    "alias detach clone contiguous _to_copy copy t transpose permute squeeze unsqueeze expand "
    "lift_fresh_copy _npu_dtype_cast npu_dtype_cast"
)
_ELEMENTWISE = _names(
    "empty_like zeros_like ones_like full_like rand_like randn_like fill zero masked_fill where "
    "stack native_dropout bernoulli floor_divide view_as_real view_as_complex polar complex "
    "__and__ __or__ __xor__ _prelu_kernel hardswish log_sigmoid_forward"
)
# An element depends on its own index and on lower ones, so rows that are added change none before.
CAUSAL = _names("tril triu cumsum cumprod cummax cummin logcumsumexp")
_ALONG_DIM = _names(
    "_softmax _log_softmax _safe_softmax cat split split_with_sizes unsafe_split select slice "
    "unbind sort topk kthvalue flip roll gather index_select scatter scatter_add index_add "
    "index_copy glu sum mean amax amin max min argmax argmin any all prod var std var_mean "
    "logsumexp linalg_vector_norm"
)
_ALL_BUT_THE_FIRST = _names(
    "convolution max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d upsample_nearest2d "
    "upsample_bilinear2d upsample_bicubic2d native_group_norm"
)
# Writes at given indices. Rows that repeat the last one write again what it has written.
OVERWRITES = _names("index_put index_copy scatter paged_kv_write")
PERMUTATIONS = _names("sort argsort topk")
LOOKUPS = _names("index gather index_select embedding")


def name_of(node: fx.Node) -> str:
    """Returns one name for an operator's overloads and its in-place form."""
    if not isinstance(node.target, private.OpOverload):
        return ""
    if node.target.namespace not in ("aten", "npu") and node.target not in KERNELS:
        return str(node.target)
    name: str = node.target.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def is_foreign(node: fx.Node) -> bool:
    """Tells whether it is another library's operator, whose name has its namespace in it."""
    return "." in name_of(node)


def is_attention(node: fx.Node) -> bool:
    return node.target is attention or name_of(node).startswith("_scaled_dot_product")


def is_random(node: fx.Node) -> bool:
    """Attention is tagged as random for its dropout, which inference does not use."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and not is_attention(node)


def ordered_dimensions(node: fx.Node, source: fx.Node) -> set[int]:
    """Returns the input's dimensions along which an element's result depends on its index."""
    if name_of(node) not in CAUSAL and not is_attention(node):
        return set()
    along, rank = private.named_arguments(node).get("dim"), len(source.meta["spec"].shape)
    return {each % rank for each in ([-1, -2] if along is None else [along])}


def _fills_by_mask(given: dict[str, Any]) -> bool:
    """Tells whether an `index_put` has the form `x[mask] = 0`."""
    specs = [each and each.meta["spec"] for each in (*given["indices"], given["values"])]
    if len(specs) != 2 or None in specs:
        return False
    return specs[0].dtype == torch.bool and not specs[1].shape


def mixed_dimensions(node: fx.Node, source: fx.Node) -> Collection[int]:
    """Returns the input's dimensions that the operator mixes. An unlisted one mixes them all."""
    every = range(len(source.meta["spec"].shape))
    name, given = name_of(node), private.named_arguments(node)
    tags = getattr(node.target, "tags", ())

    def dimensions(listed: Any) -> Collection[int]:
        listed = [listed] if isinstance(listed, int) else listed
        return {each % max(len(every), 1) for each in listed} if listed else every

    def is_argument(*names: str) -> bool:
        return any(given.get(each) is source for each in names)

    if torch.Tag.pointwise in tags or name in REARRANGEMENTS | _ELEMENTWISE | FACTORIES | CAUSAL:
        return ()
    if name in _ALONG_DIM:
        is_lookup = name in LOOKUPS and is_argument("index")
        return () if is_lookup else dimensions(given.get("dim", given.get("dims")))
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        *_, left, right = node.args
        return [every[-1]] * (left is source) + [every[-2]] * (right is source)
    if name == "embedding":
        return [0] if is_argument("weight") else ()
    if name == "index_put" and _fills_by_mask(given):
        return ()
    if name in ("index", "index_put") and not given.get("accumulate"):
        if is_argument("self"):
            return [at for at, index in enumerate(given["indices"]) if index is not None]
        return () if name == "index" else every
    if name in ("native_layer_norm", "_fused_rms_norm"):
        return every[-len(given["normalized_shape"]) :]
    if name == "constant_pad_nd":
        sides = given["pad"]
        return [every[-1 - at // 2] for at, amount in enumerate(sides) if amount]
    if name == "repeat":
        times = given["repeats"][len(given["repeats"]) - len(every) :]
        return [at for at in every if times[at] != 1]
    if is_attention(node):
        lengths = {given[each].meta["spec"].shape[-2] for each in ("query", "key")}
        is_causal = given.get("is_causal") and len(lengths) == 1
        if is_argument("key", "value") and not is_causal:
            return every[-2:]
        return every[-1:]
    if "batch_norm" in name and not given.get("training"):
        return every[1:2]
    if name in _ALL_BUT_THE_FIRST and is_argument("input", "self"):
        return every[1:]
    shared = ("weights", "key_cache", "value_cache", "rope_cache", "latent_cache")
    if node.target in KERNELS and not is_argument(*shared):
        by_vector = ("linear", "rms_norm", "add_rms_norm", "rotary", "swiglu")
        return every[-1:] if name in by_vector else every[1:]
    return every
