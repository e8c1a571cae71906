"""The requests that `warm` sends, since vllm-ascend builds some kernels only when one is needed."""

from typing import Any

Rounds = list[list[tuple[Any, Any]]]  # a round's prompts run together, each with its sampling
_SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "seed": 1},
    {"temperature": 0.7, "repetition_penalty": 1.1, "presence_penalty": 0.1, "logprobs": 2},
    {"temperature": 0.7, "min_p": 0.05, "min_tokens": 2, "logit_bias": {1: 0.1}},
]
_NEW_TOKENS = 4


def of(vllm_config: Any) -> Rounds:
    """Tries each kind of sampling alone, and then all beside a prompt that needs two chunks."""
    from vllm import SamplingParams

    model = vllm_config.model_config
    is_text = model.runner_type == "generate" and not model.is_encoder_decoder
    if vllm_config.device_config.device_type != "npu" or not is_text:
        return []

    def request(length: int, sampling: dict[str, Any]) -> tuple[Any, Any]:
        length = max(min(length, model.max_model_len - _NEW_TOKENS), 1)
        tokens = [(length + 7 * at) % min(model.get_vocab_size(), 1000) for at in range(length)]
        options = {"max_tokens": _NEW_TOKENS, "ignore_eos": True, **sampling}
        return {"prompt_token_ids": tokens}, SamplingParams(**options)

    alone = [[request(9 + at, sampling)] for at, sampling in enumerate(_SAMPLING)]
    together = [request(3 + at, sampling) for at, sampling in enumerate(_SAMPLING)]
    chunked = request(vllm_config.scheduler_config.max_num_batched_tokens + 1, _SAMPLING[0])
    return [*alone, [*together, chunked]]
