"""An attention backend for vLLM that runs on our paged operators."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_layout import KVCacheLayout

from graph_backend import kernels
from graph_backend._errors import ModelError
from graph_backend.kernels.cpu import DTYPES


@dataclass(frozen=True)
class Metadata:
    query_ends: Tensor  # where each request's tokens end in the step
    slot_mapping: Tensor
    block_tables: Tensor
    seq_lens: Tensor


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)  # vLLM declares it abstract

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **more: Any) -> Metadata:
        step, requests = common_attn_metadata, common_attn_metadata.num_reqs
        return Metadata(
            step.query_start_loc_cpu[1 : requests + 1],
            step.slot_mapping[: step.num_actual_tokens].long(),
            step.block_table_tensor[:requests].int().contiguous(),
            step.seq_lens[:requests].long(),
        )


class CpuAttention(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **others: Any,
    ) -> None:
        lacking = {
            "ALiBi": alibi_slopes is not None,
            "soft-capped scores": bool(logits_soft_cap),
            "a KV-cache dtype of its own": kv_cache_dtype != "auto",
            "attention other than a decoder's": attn_type != "decoder",
            "layers that share a KV cache": kv_sharing_target_layer_name is not None,
            **{name: value is not None for name, value in others.items()},
        }
        if needed := [feature for feature, is_used in lacking.items() if is_used]:
            raise ModelError(
                f"the CPU platform's attention lacks {needed[0]}; choose another model"
            )
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads or num_heads, kv_cache_dtype
        self._window = sliding_window or 0
        self._write, self._attend = kernels.paged_kv_write, kernels.paged_attention

    def bind(self, kv_cache: Tensor) -> None:
        """Takes a layer's memory, [blocks, heads, tokens, 2 * size], as our two caches."""
        blocks, _, block_size, _ = kv_cache.shape
        self._caches = tuple(kv_cache.view(2, blocks, block_size, -1))

    def use(self, tuned: Mapping[Any, Any]) -> None:
        """Switches to the native versions of our operators, which come from the cache."""
        if self._caches[0].dtype in DTYPES:
            self._write = tuned.get(self._write, self._write)
            self._attend = tuned.get(self._attend, self._attend)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        step: Metadata | None,
        output: Tensor,
        **more: Any,
    ) -> Tensor:
        if step is None:  # a profiling run
            return output.zero_()
        result, tokens = output, step.slot_mapping.size(0)
        if tokens < output.size(0):  # padded to a bucket
            output[tokens:] = 0
            query, key, value, output = (each[:tokens] for each in (query, key, value, output))
        self._write(key, value, *self._caches, step.slot_mapping)
        paged = query, *self._caches, step.block_tables, step.seq_lens
        if tokens == step.seq_lens.size(0):
            output.copy_(self._attend(*paged, self.scale, self._window))
        else:
            ends = step.query_ends
            output.copy_(kernels.prefill_attention(*paged, ends, self.scale, self._window))
        return result


class CpuAttentionBackend(AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return CpuAttention

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)  # one run of memory for each layer

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
