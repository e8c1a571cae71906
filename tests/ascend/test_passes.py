"""Each pattern, and its near misses. Fused or not, the graph must compute what the function does.

Axes are of equal length where they can be, so that no shape gives a near miss away.
"""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import gelu, silu
from torch.testing import assert_close

from graph_backend import kernels
from graph_backend.cache.layered import Cache
from graph_backend.compilers.ascend.passes import fusion
from graph_backend.compilers.source import execute, render
from graph_backend.graphs.build.specialize import specialize
from graph_backend.graphs.lookup import Lookup
from graph_backend.graphs.spec import Call, GraphSpec
from graph_backend.runner.model import experts as interface
from graph_backend.settings import load


@pytest.fixture
def fused(cache):
    """The calls in a function's graph after the passes, ours by their short names."""

    @torch.no_grad()
    def calls(function, *tensors):
        spec = GraphSpec(function, "test", (1,), lambda _: Call(tensors), None)
        graph = specialize(Lookup(spec, load({}), Cache(cache)).traces.at(1), 1)
        fusion.remove_complex_numbers(graph)
        fusion.fuse(graph)
        graph.lint()
        ours, theirs = ([each.clone() for each in tensors] for _ in range(2))
        results = execute(render(graph), "test", {})["forward"](*ours)
        expected = torch.utils._pytree.tree_leaves(function(*theirs))
        for got, wanted in zip([*results, *ours], [*expected, *theirs], strict=True):
            assert_close(got.cpu(), wanted.cpu(), rtol=0, atol=0.01 * wanted.abs().max().item())
        names = (str(node.target).split(".") for node in graph.nodes if node.op == "call_function")
        return [name[1] for name in names if len(name) == 3]

    torch.manual_seed(0)
    return calls


def random(*shape, dtype=torch.float16):
    return torch.randn(shape).to("npu", dtype)


def cases(matches, misses):
    rows = [(each, True) for each in matches] + [(each, False) for each in misses]
    return pytest.mark.parametrize(("changes", "matches"), rows, ids=str)


def norm(x, weight, axis=-1, epsilon=1e-6, power=2, how=""):
    wide = x.float()
    square = (wide + 1 if how == "of another tensor" else wide).pow(power)
    mean = square.sum(axis, keepdim=True) if how == "sum" else square.mean(axis, keepdim=True)
    root = mean.rsqrt() + epsilon if how == "epsilon outside" else (mean + epsilon).rsqrt()
    if how == "scaled epsilon":
        root = torch.add(mean, epsilon, alpha=1e6).rsqrt()
    if how == "written meanwhile":
        x.mul_(2)
    normed = (wide * root).to(torch.bfloat16 if how == "other dtype" else x.dtype)
    result = weight * normed.to(x.dtype)
    return (result, root + 1) if how == "root used" else result


@cases(
    [{}, {"epsilon": 0.5}],
    [
        *({"axis": 0}, {"power": 4}, {"how": "sum"}, {"how": "epsilon outside"}),
        *({"how": "scaled epsilon"}, {"how": "of another tensor"}, {"how": "other dtype"}),
        *({"how": "root used"}, {"how": "written meanwhile"}),
    ],
)
def test_rms_norm(fused, changes, matches):
    assert ("rms_norm" in fused(lambda *a: norm(*a, **changes), random(8, 8), random(8))) == matches


@cases([{}], [{"alpha": 2}, {"rows": 1}, {"is_written": True}])
def test_add_rms_norm(fused, changes, matches):
    def block(x, residual, weight):
        total = torch.add(x, residual, alpha=changes.get("alpha", 1))
        normed = norm(total, weight)
        return normed, total.mul_(2) if changes.get("is_written") else total

    given = random(8, 8), random(changes.get("rows", 8), 8), random(8)
    assert ("add_rms_norm" in fused(block, *given)) == matches


@pytest.mark.parametrize(
    ("gated", "calls"),
    [
        (lambda x: silu(x[:, :4]) * x[:, 4:], ["swiglu"]),
        (lambda x: x.chunk(2, 1)[1] * silu(x.chunk(2, 1)[0]), ["swiglu"]),
        # These are SwiGLU too, but not of the tensor's own halves.
        (lambda x: silu(x[:, 4:]) * x[:, :4], ["slice", "slice", "cat", "swiglu"]),
        (lambda x: silu(x[:4]) * x[4:], ["slice", "slice", "cat", "swiglu"]),
        (lambda x: silu(x[:, ::2]) * x[:, 1::2], ["slice", "slice", "cat", "swiglu"]),
        (lambda x: gelu(x[:, :4]) * x[:, 4:], None),
        (lambda x: silu(x[:, :4]) * x[:1, 4:], None),
        (lambda x: ((gate := silu(x[:, :4])) * x[:, 4:], gate), None),
    ],
)
def test_swiglu(fused, gated, calls):
    found = fused(gated, random(8, 8))
    assert found == calls if calls else "swiglu" not in found


@cases([{}], [{"how": how} for how in ("order", "sign", "axis", "difference", "turned used")])
def test_rotary_of_halves(fused, changes, matches):
    how = changes.get("how")

    def rotate(x, cos, sin):
        axis = 2 if how == "axis" else 3
        first, second = x.narrow(axis, 0, 4), x.narrow(axis, 4, 4)
        parts = {"order": [-first, second], "sign": [second, -first]}.get(how, [-second, first])
        turned = torch.cat(parts, axis)
        result = torch.add(x * cos, turned * sin, alpha=-1 if how == "difference" else 1)
        return (result, turned) if how == "turned used" else result

    given = random(2, 2, 8, 8), random(2, 1, 8, 8), random(2, 1, 8, 8)
    assert ("rotary" in fused(rotate, *given)) == matches


def rotate_pairs(x, cos, sin, how=None):
    even, odd = x[..., 0::2], x[..., 1::2]
    even, odd = {"odd first": (odd, even), "halves": x.chunk(2, -1)}.get(how, (even, odd))
    real = even * cos + odd * sin if how == "sign" else even * cos - odd * sin
    imaginary = odd * sin + even * cos if how == "cos for sin" else odd * cos + even * sin
    parts = [imaginary, real] if how == "order" else [real, imaginary]
    result = torch.cat(parts, 2 if how == "axis" else -1)
    return (result, real) if how == "part used" else result


@cases(
    [{}],
    [
        {"how": how}
        for how in ("odd first", "halves", "sign", "cos for sin", "order", "axis", "part used")
    ],
)
def test_rotary_of_pairs(fused, changes, matches):
    given = random(2, 2, 3, 64), random(2, 1, 3, 32), random(2, 1, 3, 32)
    assert (
        "interleaved_rotary" in fused(lambda *a: rotate_pairs(*a, **changes), *given)
    ) == matches


@cases(
    [{}, {"scale": 1.5}, {"parted": (-1, 2)}, {"parted": (2, -1)}, {"parted": (-1, 4)}],
    [{"scale": 1j}, {"how": "moved"}, {"how": "product used"}, {"how": "sum"}],
)
def test_rotary_of_complex_pairs(fused, changes, matches):
    how = changes.get("how")

    def rotate(x, angles):
        turns = (torch.polar(torch.ones_like(angles), angles) * changes.get("scale", 1.0))[:, None]
        numbers = torch.view_as_complex(x.float().reshape(2, 2, 2, -1, 2))
        product = numbers + turns if how == "sum" else numbers * turns
        pairs = torch.view_as_real(product)
        result = (pairs.transpose(1, 2) if how == "moved" else pairs).flatten(3).to(x.dtype)
        if "parted" in changes:
            result = result.unflatten(-1, changes["parted"]).transpose(-1, -2).flatten(-2)
        return (result, pairs + 1) if how == "product used" else result

    found = fused(rotate, random(2, 2, 2, 64), random(2, 2, 32, dtype=torch.float32))
    assert ("interleaved_rotary" in found, "polar" not in found) == (matches, matches)
    if matches:  # only the exact way back undoes the move into pairs
        assert ("transpose" not in found) == (changes.get("parted") == (-1, 2))


def through_experts(x, gate_up, down, experts, weights, gate=None):
    module = SimpleNamespace(gate_up_proj=gate_up, down_proj=down, is_transposed=False)
    module.has_gate, module.has_bias = True, False
    module._apply_gate = gate or (lambda rows: silu(rows[:, :16]) * rows[:, 16:])
    return interface._experts(module, x, experts, weights)


def moe_tensors(tokens=16, experts=16):
    return random(tokens, 16), random(experts, 32, 16) / 4, random(experts, 16, 16) / 4


def hidden_outside(scores, of_groups, fill, how):
    marks = torch.zeros_like(of_groups)
    marks.scatter_(1, of_groups.topk(2, largest=how != "worst groups")[1], 1)
    spread = (
        marks[:, None].expand(-1, 4, 4) if how == "strided" else marks[..., None].expand(-1, 4, 4)
    )
    mask = spread.reshape(-1, 16).bool()
    return scores.masked_fill(mask if how == "inverted" else ~mask, fill)


_GROUP_MISSES = ("worst groups", "strided", "inverted", "group axis")


@cases(
    [{}, {"is_normalised": True}, {"groups": 4}],
    [
        *({"how": how} for how in ("axis", "smallest", "scores used", "scaled first", "narrow")),
        *({"groups": 4, "how": how} for how in _GROUP_MISSES),
        {"groups": 4, "fill": 0.5},
    ],
)
def test_softmax_router(fused, changes, matches):
    how = changes.get("how")

    def layer(logits, *tensors):
        wide = logits.half() if how == "narrow" else logits
        scores = chosen = wide.softmax(0 if how == "axis" else 1)
        if how == "scaled first":
            chosen = scores * -1
        if "groups" in changes:
            best = scores.view(-1, 4, 4).max(1 if how == "group axis" else 2)[0]
            chosen = hidden_outside(scores, best, changes.get("fill", 0.0), how)
        weights, experts = chosen.topk(3, largest=how != "smallest")
        if changes.get("is_normalised"):
            weights /= weights.sum(-1, keepdim=True)
        result = through_experts(*tensors, experts, weights)
        return (result, scores) if how == "scores used" else result

    found = fused(layer, random(16, 16, dtype=torch.float32), *moe_tensors())
    wanted = "grouped_softmax_gating" if "groups" in changes else "softmax_gating"
    assert [name for name in found if "gating" in name] == [wanted] * matches
    assert found.count("init_routing") == found.count("finalize_routing") == 1


def test_a_router_that_feeds_no_experts_keeps_its_order(fused):
    found = fused(lambda x: x.softmax(1).topk(3, sorted=False), random(4, 16, dtype=torch.float32))
    assert "softmax_gating" not in found


@cases(
    [{}, {"epsilon": 0.5}, {"scale": 0.3}, {"how": "no groups"}, {"how": "no bias"}],
    [
        *({"how": how} for how in _GROUP_MISSES),
        *({"how": how} for how in ("biased weights", "sum axis", "scaled first", "unnormalised")),
        *({"how": how} for how in ("bias inside", "scores used", "total used")),
        *({"best": 3}, {"fill": 0.9}),
    ],
)
def test_sigmoid_router(fused, changes, matches):
    how = changes.get("how")

    def layer(logits, bias, *tensors):
        scores = logits.sigmoid()
        biased = (logits + bias).sigmoid() if how == "bias inside" else scores + bias
        biased = chosen = scores if how == "no bias" else biased
        if how != "no groups":
            axis = 1 if how == "group axis" else 2
            best = biased.view(-1, 4, 4).topk(changes.get("best", 2), axis)[0].sum(axis)
            chosen = hidden_outside(biased, best, changes.get("fill", -torch.inf), how)
        experts = chosen.topk(3)[1]
        weights = (biased if how == "biased weights" else scores).gather(1, experts)
        weights = weights * 2 if how == "scaled first" else weights
        total = weights.sum(0 if how == "sum axis" else 1, keepdim=True)
        if how != "unnormalised":
            weights /= total + changes.get("epsilon", 1e-20)
        result = through_experts(*tensors, experts, weights * changes.get("scale", 2.5))
        return result, {"scores used": scores, "total used": total}.get(how, bias) + 1

    router = random(16, 16, dtype=torch.float32), random(16, dtype=torch.float32) / 4
    found = fused(layer, *router, *moe_tensors())
    assert [name for name in found if "gating" in name] == ["sigmoid_gating"] * matches


def choices(tokens, k):
    return torch.rand(tokens, 16).argsort()[:, :k].contiguous().to("npu"), random(tokens, k)


@pytest.mark.parametrize(
    ("gate", "k", "matches"),
    [
        (None, 1, True),
        (None, 4, True),
        (lambda rows: gelu(rows[:, :16]) * rows[:, 16:].clamp(-1, 1), 4, True),
        (lambda rows: rows[:, :16].cumsum(0), 4, False),
        (lambda rows: rows[:, :16] * rows[:1, 16:], 4, False),
        (lambda rows: rows[:, :16] * torch.arange(16, device="npu")[:, None], 4, False),
    ],
)
def test_experts_are_sorted_once_if_their_activation_treats_rows_alike(fused, gate, k, matches):
    found = fused(lambda *a: through_experts(*a, gate), *moe_tensors(4), *choices(4, k))
    sorts = found.count("init_routing"), found.count("finalize_routing")
    assert (sorts, found.count("grouped_matmul")) == ((1, 1) if matches else (2, 0), 2)


@cases(
    [{}],
    [{"how": h} for h in ("tiled", "other experts", "sum axis", "weights axis", "rows used")],
)
def test_experts(fused, changes, matches):
    how = changes.get("how")

    def layer(x, gate_up, down, experts, weights):
        rows = (x[None] if how == "tiled" else x[:, None]).expand(4, 4, -1).flatten(0, 1)
        chosen = experts.flatten()
        middle = kernels.expert_linear(rows, gate_up, chosen)[:, :16].relu()
        chosen = 15 - chosen if how == "other experts" else chosen
        by_token = kernels.expert_linear(middle, down, chosen).view(4, 4, -1)
        scales = weights[:1, :, None] if how == "weights axis" else weights[:, :, None]
        result = (by_token * scales).sum(0 if how == "sum axis" else 1)
        return (result, middle) if how == "rows used" else result

    assert ("finalize_routing" in fused(layer, *moe_tensors(4), *choices(4, 4))) == matches


@cases([{}], [{"alpha": 2}, {"rows": 1}, {"how": "used"}, {"how": "moved"}])
def test_shared_experts(fused, changes, matches):
    def layer(shared, *tensors):
        routed = through_experts(*tensors)
        term = routed.transpose(0, 1) if changes.get("how") == "moved" else routed
        total = torch.add(term, shared, alpha=changes.get("alpha", 1))
        return (total, routed) if changes.get("how") == "used" else total

    given = random(changes.get("rows", 16), 16), *moe_tensors(), *choices(16, 2)
    assert ("add" not in fused(layer, *given)) == matches


@cases(
    [{}, {"epsilon": 0.5}],
    [
        *({"how": h} for h in ("order", "other tensor", "latent used", "key used", "scaled")),
        *({"rank": 256}, {"blocks": 3}),
    ],
)
def test_latent_kv_write(fused, changes, matches):
    how, rank = changes.get("how"), changes.get("rank", 512)

    def write(kv, weight, cos, sin, ropes, latents, slots):
        latent, rope = (
            kv.split([64, rank], -1)[::-1] if how == "order" else kv.split([rank, 64], -1)
        )
        rope = (kv + 1).split([rank, 64], -1)[1] if how == "other tensor" else rope
        value = norm(latent, weight, epsilon=changes.get("epsilon", 1e-6))
        key = rotate_pairs(rope.view(4, 1, 1, 64), cos, sin)
        value = value * 2 if how == "scaled" else value
        kernels.paged_kv_write(key[:, 0], value, ropes, latents, slots)
        return {"latent used": value, "key used": key}.get(how, weight) + 1

    padded = [0, 1, 2, 2]
    kv, cos, sin = (random(3, *shape)[padded] for shape in [(1, rank + 64), *[(1, 1, 32)] * 2])
    caches = (random(changes.get("blocks", 4), 16, 1, size) for size in (64, rank))
    slots = torch.tensor([40, 3, 17], device="npu")[padded]
    assert (
        "latent_kv_write" in fused(write, kv, random(rank), cos, sin, *caches, slots)
    ) == matches


@cases([{}], [{"sizes": [12, 4]}, {"axis": 0}, {"how": "written"}, {"how": "returned"}])
def test_a_split_of_a_cat(fused, changes, matches):
    def parts(first, second, weight):
        joined = torch.cat([first, second], changes.get("axis", 1))
        sizes = changes.get("sizes", [joined.shape[1] // 2] * 2)
        part = joined.split(sizes, 1)[1]
        if changes.get("how") == "written":
            second.add_(1)
        if changes.get("how") == "returned":
            return part
        return kernels.rms_norm(part, weight[: sizes[1]], 1e-6)

    assert ("cat" not in fused(parts, random(8, 8), random(8, 8), random(8))) == matches


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda x: (x * 2).sin() + (x * 2).cos(), 1),
        (lambda x: (x * 2).sin() + (x * 3).cos(), 2),
        (lambda x: (x * 2).add_(1) + x * 2, 2),
        (lambda x: (x * 2).sin() + x.add_(1).cos() + x * 2, 2),
        (lambda x: (x * 2, x * 2), 2),  # its caller may write to one
    ],
)
def test_equal_calls_are_shared(fused, function, products):
    assert fused(function, random(4, 4)).count("mul") == products
