"""The write to a latent cache, with the norm and the rotary embedding before it."""

from torch import fx

from graph_backend import kernels
from graph_backend.compilers.ascend.passes import matching as m
from graph_backend.compilers.ascend.passes.matching import Rewriter, call, require, shape
from graph_backend.kernels.latent_kv_write import NPU


def kv_write(graph: Rewriter, node: fx.Node) -> None:
    """Fuses the three only within the operator's limits, since each has a vendor's kernel too."""
    key, value, *caches, slots = call(node, kernels.paged_kv_write).values()
    turned = call(m.before_reshapes(key), kernels.interleaved_rotary)
    normed = call(m.before_reshapes(value), kernels.rms_norm)
    latent, rope = (m.before_reshapes(each["x"]) for each in (normed, turned))
    (kv, start), rank, size = m.part(latent), shape(normed["x"])[-1], shape(turned["x"])[-1]
    require(start == 0 and m.part(rope) == (kv, rank) and shape(kv)[-1] == rank + size)
    require((shape(latent)[-1], shape(rope)[-1]) == (rank, size))
    # A prefill's many slots would take too long to compare with each other.
    tokens = shape(slots)[0]
    require(type(tokens) is int and shape(turned["x"]) == (tokens, 1, 1, size))
    require(shape(turned["cos"]) == (tokens, 1, 1, size // 2))
    rest = normed["weight"], normed["epsilon"], turned["cos"], turned["sin"], *caches, slots
    outlines = fx.map_arg(rest, lambda each: m.spec(each).outline())
    require(not NPU.limits(m.spec(kv).outline().reshape(tokens, 1, 1, -1), *outlines))  # type: ignore[arg-type,misc]
    with graph.replacing([node], [kv, *rest]):
        graph.add(kernels.latent_kv_write, graph.reshape(kv, tokens, 1, 1, -1), *rest)
