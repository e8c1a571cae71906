"""The passes that put our fused operators into the graphs of stock models, in their order."""

from torch import fx

from graph_backend import kernels
from graph_backend.compilers.ascend.passes import dense, experts, latent, rotary, routers, simplify
from graph_backend.compilers.ascend.passes.matching import Rewriter
from graph_backend.kernels.library import NAMESPACE

_PATTERNS = (
    *(dense.rms_norm, dense.add_rms_norm, dense.swiglu, rotary.of_halves, rotary.of_pairs),
    *(routers.softmax, routers.sigmoid, experts.routed, experts.alone, experts.shared),
    *(simplify.split_of_cat, simplify.transposed_back),
    *(rotary.pairs_made_halves_again, latent.kv_write),
)


def remove_complex_numbers(graph: fx.Graph) -> None:
    """Rewrites complex rotary embeddings in a whole graph, which would be cut at each of them."""
    if any(node.meta.get("spec") and node.meta["spec"].dtype.is_complex for node in graph.nodes):
        Rewriter(graph).apply(rotary.OfComplexPairs())
        _remove_dead_code(graph)


def fuse(graph: fx.Graph) -> None:
    """Puts our fused operators into a piece's graph."""
    simplify.share_equal_calls(graph)
    rewriter = Rewriter(graph)
    _remove_dead_code(graph)
    for pattern in _PATTERNS:
        if rewriter.apply(pattern):
            _remove_dead_code(graph)  # or a later pattern would take it for a use


def unfused_routers(graph: fx.Graph) -> list[str]:
    """Returns a warning if experts are fed by a router that no vendor's operator fits."""
    routings = graph.find_nodes(op="call_function", target=kernels.init_routing)
    # A piece that is given its experts, as in a probe, has no router.
    has_router = any(node.args[1].op != "placeholder" for node in routings)
    if not has_router or any(node.target in routers.GATING for node in graph.nodes):
        return []
    return [
        "using slower, plain operators for the router: the vendor's gating takes the best experts "
        "of a float32 softmax, or of a float32 sigmoid whose weights are then normalised"
    ]


def _remove_dead_code(graph: fx.Graph) -> None:
    def stays(node: fx.Node) -> bool:
        # Another library's operator may have effects that it does not declare.
        is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "npu", NAMESPACE)
        return node.op != "call_function" or is_foreign or node.is_impure()

    graph.eliminate_dead_code(stays)
