"""Tuned CPU versions of our operators: their C++ source, and the Python that calls it once built.

A compiler asks `takes` about a call's shapes and dtypes, so that no call has to check them again.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graph_backend import _torch_private as private
from graph_backend import kernels
from graph_backend.devices import cpu
from graph_backend.kernels.cpu.native import THREADS, Native

DTYPES = (torch.float32, torch.bfloat16)
# The dtypes of an input and its weights that the matmuls take, as linear.cpp numbers them.
MATMUL_DTYPES = {
    (torch.float32, torch.float32): (0, 0),
    (torch.float32, torch.bfloat16): (0, 1),
    (torch.float32, torch.float16): (0, 2),
    (torch.bfloat16, torch.bfloat16): (1, 1),
}


def is_faster_than_torch(
    rows: int, depth: int, dtype: torch.dtype, of_weights: torch.dtype
) -> bool:
    """With many rows, arithmetic is the cost, and torch may have better instructions for it."""
    if dtype != of_weights:
        return True  # torch would first copy the weights
    if dtype == torch.bfloat16:
        # In this order, since asking about a symbolic `rows` puts a condition on the tape.
        return not cpu.has_bfloat16_matrices() or rows <= 32
    return rows <= (128 if depth <= 2048 else 64)


@dataclass(frozen=True)
class CpuKernel:
    file: str
    symbol: str
    takes: Callable[..., bool]
    run: Callable[..., Any]  # takes the native function, then the operator's arguments

    def source(self) -> str:
        parts = ("numbers.h", "replay.h", self.file)
        return "".join(Path(__file__).with_name(part).read_text() for part in parts)

    def bind(self, native: Native, operator: Any) -> Callable[..., Any]:
        """Returns a function that is called like `operator`, and has it as an attribute."""
        bound = functools.partial(self.run, native)
        vars(bound)["operator"] = operator
        return bound


def _are_plain(*tensors: Tensor) -> bool:
    """Whether all are contiguous, not empty and of one dtype of ours. They are read in place."""
    kinds = {(tensor.dtype, tensor.is_contiguous(), tensor.numel() > 0) for tensor in tensors}
    return kinds in ({(dtype, True, True)} for dtype in DTYPES)


def _takes_weights(x: Tensor, *weights: Tensor, biases: Sequence[Tensor] = ()) -> bool:
    kinds = {(x.dtype, each.dtype, each.is_contiguous(), each.numel() > 0) for each in weights}
    is_known = kinds in ({(*dtypes, True, True)} for dtypes in MATMUL_DTYPES)
    return is_known and _are_plain(x.contiguous(), *biases)


def _matmul_words(x: Tensor, weights: Tensor) -> list[Any]:
    return [*MATMUL_DTYPES[x.dtype, weights.dtype], THREADS, x]


def _linear(
    native: Native, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> list[Tensor]:
    x = x.contiguous()
    *leading, depth = x.shape
    rows = math.prod(leading)
    if not is_faster_than_torch(rows, depth, x.dtype, weights[0].dtype):
        return [_many_rows(x, *layer) for layer in zip(weights, biases, strict=True)]
    call = [*_matmul_words(x, weights[0]), rows, depth, len(weights), 0]
    outputs = []
    for weight, bias in zip(weights, biases, strict=True):
        outputs.append(output := x.new_empty((*leading, columns := weight.size(0))))
        call += (weight, 0 if bias is None else bias, output, columns)
    native(*call)
    return outputs


def _many_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch gives float32 to MKL where it has that, which takes twice oneDNN's time on AMD."""
    backends = torch.backends
    has_both = backends.mkl.is_available() and backends.mkldnn.is_available()
    if x.dtype == torch.float32 and has_both and backends.mkldnn.enabled and not cpu.is_intel():
        return private.onednn_linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def _takes_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> bool:
    return _takes_weights(x, *weights, biases=[bias for bias in biases if bias is not None])


def _expert_linear(native: Native, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    x, experts = x.contiguous(), experts.long().contiguous()
    (count, columns, depth), rows = weights.shape, x.size(0)
    output = x.new_empty((rows, columns))
    native(*_matmul_words(x, weights), rows, depth, count, experts, weights, 0, output, columns)
    return output


def _head_linear(native: Native, x: Tensor, weights: Tensor) -> Tensor:
    x, (heads, columns, depth) = x.contiguous(), weights.shape
    output = x.new_empty((x.size(0), heads, columns))
    rows = x.size(0) * heads
    native(*_matmul_words(x, weights), rows, depth, heads, 0, weights, 0, output, columns)
    return output


def _takes_head_linear(x: Tensor, weights: Tensor) -> bool:
    return _takes_weights(x, weights) and x.shape[1:] == weights.shape[::2]


def _width(cache: Tensor) -> int:
    return math.prod(cache.shape[2:])


def _kv_write(
    native: Native, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> None:
    key, value, slots = key.contiguous(), value.contiguous(), slots.long().contiguous()
    (blocks, block_size), item = keys.shape[:2], key.itemsize
    halves = key, keys, _width(keys) * item, value, values, _width(values) * item
    native(slots, slots.size(0), blocks * block_size, *halves)


def _takes_kv_write(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> bool:
    return (
        _are_plain(key.contiguous(), value.contiguous(), keys, values)
        and keys.shape[:2] == values.shape[:2]
        and key.flatten(1).shape == (*slots.shape, _width(keys))
        and value.flatten(1).shape == (*slots.shape, _width(values))
    )


def _attention(
    native: Native,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    lengths: Tensor,
    query_ends: Tensor | None,
    scale: float,
    window: int = 0,
    *,
    latent_query: Tensor | int = 0,
) -> Tensor:
    query, tables, lengths = query.contiguous(), tables.contiguous(), lengths.long().contiguous()
    ends = 0 if query_ends is None else query_ends.long().contiguous()
    (tokens, heads, key_size), (blocks, block_size) = query.shape, keys.shape[:2]
    kv_heads, (batch, table_width) = _width(keys) // key_size, tables.shape
    output = query.new_empty((tokens, heads, value_size := _width(values) // kv_heads))
    sizes = tokens, batch, heads, kv_heads, key_size, value_size, blocks, block_size, table_width
    tensors = query, keys, values, output, latent_query, tables, lengths, ends
    native(query.itemsize, THREADS, *tensors, *sizes, window, float(scale))
    return output


def _decode_attention(native: Native, *given: Any, **latent: Any) -> Tensor:
    query, keys, values, tables, lengths, *rest = given
    return _attention(native, query, keys, values, tables, lengths, None, *rest, **latent)


def _latent_attention(native: Native, query: Tensor, query_rope: Tensor, *given: Any) -> Tensor:
    return _decode_attention(native, query_rope, *given, latent_query=query.contiguous())


def _takes_latent(query: Tensor, query_rope: Tensor, *given: Any) -> bool:
    ropes, latents = given[:2]
    return (
        _takes_decode(query_rope, *given)
        and _are_plain(query.contiguous(), latents)
        and (*query.shape, _width(ropes))
        == (*query_rope.shape[:2], _width(latents), query_rope.size(2))
    )


def _takes_decode(query: Tensor, *given: Any) -> bool:
    return _takes_attention(len(query), query, *given[:4])


def _takes_prefill(query: Tensor, *given: Any) -> bool:
    if query.dtype == torch.bfloat16 and cpu.has_bfloat16_matrices():
        return False  # torch's attention uses those instructions, and ours does not
    query_ends = given[4]
    return query_ends.ndim == 1 and _takes_attention(len(query_ends), query, *given[:4])


def _takes_attention(
    batch: int, query: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor
) -> bool:
    (_, heads, key_size), width = query.shape, _width(keys)
    return (
        _are_plain(query.contiguous(), keys, values)
        and keys.shape[:2] == values.shape[:2]
        and width % key_size == heads % (width // key_size) == 0
        and (tables.dtype, tables.shape[:-1], lengths.shape) == (torch.int32, (batch,), (batch,))
    )


CPU_KERNELS = {
    kernels.linear: CpuKernel("linear.cpp", "linear", _takes_linear, _linear),
    kernels.expert_linear: CpuKernel(
        "linear.cpp",
        "linear",
        lambda x, weights, _: _takes_weights(x, weights),
        _expert_linear,
    ),
    kernels.head_linear: CpuKernel("linear.cpp", "head_linear", _takes_head_linear, _head_linear),
    kernels.latent_attention: CpuKernel(
        "paged.cpp", "paged_attention", _takes_latent, _latent_attention
    ),
    kernels.paged_kv_write: CpuKernel("paged.cpp", "paged_kv_write", _takes_kv_write, _kv_write),
    kernels.paged_attention: CpuKernel(
        "paged.cpp", "paged_attention", _takes_decode, _decode_attention
    ),
    kernels.prefill_attention: CpuKernel(
        "paged.cpp", "paged_attention", _takes_prefill, _attention
    ),
}
