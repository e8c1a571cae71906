"""Each row through the linear layer of the expert that it has chosen. No weight is copied."""

from torch import Tensor

from graph_backend.kernels.grouped_matmul import grouped_matmul
from graph_backend.kernels.library import define
from graph_backend.kernels.linear import one_layer
from graph_backend.kernels.routing import init_routing


def reference(
    x: Tensor,  # [rows, depth]
    weights: Tensor,  # [experts, columns, depth]; on a CPU, they may be narrower than `x`
    experts: Tensor,  # [rows]
) -> Tensor:  # [rows, columns]
    output = _shape(x, weights, experts)
    if x.device.type == "npu":  # in its graphs, a pass does this once for all of a layer's matmuls
        rows, places, counts = init_routing(x, experts[:, None].int(), len(weights))
        product: Tensor = grouped_matmul(rows, weights.mT, counts)
        return product.index_select(0, places)
    for expert in experts.unique().tolist():
        rows = (experts == expert).nonzero().flatten()
        output.index_copy_(0, rows, one_layer(x.index_select(0, rows), weights[expert]))
    return output


def _shape(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    if x.shape != (*experts.shape, weights.shape[2]):
        raise ValueError(f"rows {[*x.shape]} do not fit {[*weights.shape]} and {[*experts.shape]}")
    return x.new_empty(x.shape[0], weights.shape[1])


expert_linear = define(
    "expert_linear(Tensor x, Tensor weights, Tensor experts) -> Tensor", reference, shape=_shape
)
