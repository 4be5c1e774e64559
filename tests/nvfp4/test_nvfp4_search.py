"""quantize_by_search: which scales it chooses, and that the kernel chooses the same."""

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from cudaarch_nvfp4 import reference
from cudaarch_nvfp4._operations import launch, search
from cudaarch_nvfp4._operations.search import quantize_by_search, search_global_scale
from cudaarch_nvfp4._self_test import conversions
from nvfp4_helpers import assert_same_bits, assert_same_quantized, each_dtype, exact_values, hard_values

FLOAT32 = torch.finfo(torch.float32)
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def uneven_importance(cols):
    return torch.randn(cols).mul(3).exp()


def odd_importance():
    """Each row is the importance of one column of blocks."""
    rows = uneven_importance(8 * 16).view(8, 16)
    rows[0], rows[1, ::2], rows[2, 3], rows[3, 5], rows[4, :3] = 0, 0, torch.inf, torch.nan, -1
    rows[5], rows[6], rows[7] = rows[5] * 1e-42, FLOAT32.max, torch.nan
    return rows.view(-1)


def scale_bytes(q):
    return q.repack(layout="linear").scales.view(torch.uint8).cpu()


def block_errors(q, weight, column_weights=1.0):
    squares = (exact_values(q).cpu().double() - weight.cpu().double()).square() * column_weights
    return squares.view(len(weight), -1, 16).sum(-1)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_no_candidate_has_less_error(device, is_weighted):
    weight, importance = torch.randn(70, 96), uneven_importance(96) if is_weighted else torch.ones(96)
    q = quantize_by_search(weight.to(device), None, importance if is_weighted else None).to("cpu")
    shares = importance.double().view(-1, 16)
    column_weights = (shares / shares.amax(1, keepdim=True) + reference.SEARCH_DAMPING).view(-1)

    below = reference.WEIGHTED_SEARCH_BELOW if is_weighted else reference.SEARCH_BELOW
    offsets = torch.arange(-below, reference.SEARCH_ABOVE + 1).view(-1, 1, 1)
    candidates = (scale_bytes(nvfp4.quantize(weight, q.global_scale)) + offsets).clamp(0, 126).byte()
    steps = (candidates.view(torch.float8_e4m3fn).double() * q.global_scale).repeat_interleave(16, -1)
    misses = (steps[..., None] * MAGNITUDES - weight.abs()[..., None]).abs().amin(-1)
    least = (misses.square() * column_weights).view(len(offsets), 70, -1, 16).sum(-1).amin(0)
    torch.testing.assert_close(block_errors(q, weight, column_weights), least, rtol=1e-4, atol=0)


@pytest.mark.parametrize("size", [1e-41, 1e-36, 1e-20, 1.0, 1e20, 5e37])
@pytest.mark.parametrize("shift", [None, 1e-3, 1.0, 1e3])
def test_no_block_is_worse_than_plain_rounding(device, size, shift):
    weight = (torch.randn(64, 128) * torch.logspace(-5, 0, 64)[:, None] * size).to(device)
    given = None if shift is None else min(max(size / 1000 * shift, FLOAT32.tiny), FLOAT32.max)
    q = quantize_by_search(weight, given)
    plain = nvfp4.quantize(weight, q.global_scale)
    assert (block_errors(q, weight) <= block_errors(plain, weight) * (1 + 1e-4)).all()


@pytest.mark.parametrize("power", [-100, 100])
def test_the_size_of_weights_and_importance_changes_no_choice(device, power):
    weight, importance = torch.randn(40, 64, device=device), uneven_importance(64)
    q = quantize_by_search(weight, None, importance)
    scaled = quantize_by_search(weight * 2.0**power, None, importance * 2.0**-power)
    assert_same_bits(scaled.scales, q.scales)
    assert_same_bits(scaled.data, q.data)


def test_importance_lowers_the_error_of_the_outputs(device):
    weight, importance = torch.randn(128, 256, device=device), uneven_importance(256)
    results = nvfp4.quantize(weight), quantize_by_search(weight), quantize_by_search(weight, None, importance)
    plain, searched, weighted = (block_errors(q, weight, importance).sum() for q in results)
    assert weighted < searched / 2 and searched < plain


@pytest.mark.parametrize("value", [0.0, -1.0, 2.0**-140, 4.0, torch.inf, torch.nan])
def test_importance_that_tells_no_columns_apart_weighs_them_equally(device, value):
    weight = torch.randn(40, 64, device=device)
    actual = quantize_by_search(weight, None, torch.full((64,), value, device=device))
    expected = quantize_by_search(weight, None, torch.ones(64))
    torch.testing.assert_close(
        block_errors(actual, weight), block_errors(expected, weight), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize(
    ("value", "meaning"), [(torch.nan, 1e30), (torch.inf, 1e30), (-torch.inf, 0.0), (-1.0, 0.0)]
)
def test_importance_out_of_range_counts_as_the_most_or_the_least(device, value, meaning):
    weight, importance = torch.randn(40, 64, device=device), uneven_importance(64)
    odd = torch.arange(64) % 21 == 0
    actual, expected = (
        block_errors(quantize_by_search(weight, None, importance.masked_fill(odd, each)), weight)
        for each in (value, meaning)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_blocks_that_cannot_be_encoded_are_marked_as_quantize_marks_them(device):
    weight = torch.randn(4, 32, device=device)
    weight[0, 3], weight[1, 20], weight[2, 0], weight[3] = torch.nan, torch.inf, -torch.inf, 0
    q = quantize_by_search(weight)
    plain = nvfp4.quantize(weight, q.global_scale)
    special = (scale_bytes(plain) == 0x7F) | (scale_bytes(plain) == 0)
    assert special.sum() == 5 and torch.equal(scale_bytes(q)[special], scale_bytes(plain)[special])
    assert not q.data.cpu().view(4, 2, 8)[special].any()
    assert torch.equal(nvfp4.dequantize(q).isnan(), nvfp4.dequantize(plain).isnan())


@each_dtype
def test_finite_weights_stay_finite(device, dtype):
    weight = hard_values(dtype)[::7].nan_to_num().to(device)
    assert nvfp4.dequantize(quantize_by_search(weight), dtype).isfinite().all()


def test_the_global_scale_never_falls_as_weights_grow(device):
    sizes = torch.cat([torch.zeros(1), torch.logspace(-44, 38, 40), torch.tensor([FLOAT32.max])]).to(device)
    scales = torch.stack([search_global_scale(size.expand(16)) for size in sizes])
    assert scales.dtype == torch.float32 and (scales.diff() >= 0).all()
    assert scales[0] >= FLOAT32.tiny and scales[-1].isfinite()
    weight = torch.randn(8, 32, device=device)
    assert_same_bits(quantize_by_search(weight).global_scale, search_global_scale(weight))


@each_dtype
def test_views_and_leading_dimensions(device, dtype):
    values, importance = torch.randn(2 * 96 * 144 + 1).to(device, dtype), uneven_importance(193).to(device)
    whole = values[1:].view(2, 144, 96)
    views = whole, whole[0].view(96, 144).t(), whole.transpose(0, 1), values[: 7 * 192].view(7, 192)[:, ::2]
    for weight in (*views, values[:96]):
        for given in (importance[1:97], importance[1::2].double()):
            expected = quantize_by_search(weight.cpu().contiguous(), None, given.cpu().float().clone())
            assert_same_quantized(quantize_by_search(weight, None, given), expected)


def test_each_column_keeps_its_importance_in_a_large_tensor(device):
    weight, importance = torch.randn(128, 80, device=device), uneven_importance(80)
    expected = scale_bytes(quantize_by_search(weight, None, importance)).repeat(60, 1)
    assert torch.equal(scale_bytes(quantize_by_search(weight.repeat(60, 1), None, importance)), expected)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_weights_of_nothing(device, shape):
    weight = torch.empty(shape, device=device)
    q = quantize_by_search(weight, None, torch.ones(shape[1]))
    assert_same_quantized(q, nvfp4.quantize(weight, q.global_scale))


def test_the_result_is_detached(device):
    weight, scale, importance = (
        torch.rand(shape, device=device, requires_grad=True) for shape in ((8, 32), (), (32,))
    )
    assert not search_global_scale(weight).requires_grad
    assert not any(quantize_by_search(weight, given, importance).requires_grad for given in (None, scale))


@pytest.mark.parametrize("given", [None, 0.5, torch.empty((), device="meta")])
def test_meta_weights_give_meta_parts(given):
    weight = torch.empty(3, 10**6, 4112, device="meta")
    actual, expected = quantize_by_search(weight, given, torch.ones(4112)), nvfp4.quantize(weight)
    for name in ("data", "scales", "global_scale"):
        part, like = getattr(actual, name), getattr(expected, name)
        assert part.is_meta and (part.shape, part.dtype) == (like.shape, like.dtype)


def test_the_operator_and_torch_compile(device):
    torch.compiler.reset()
    weight, importance = torch.randn(40, 64, device=device), uneven_importance(64).to(device)
    arguments = weight, search_global_scale(weight), importance
    assert set(torch.library.opcheck(search.operator, arguments).values()) == {"SUCCESS"}
    compiled = torch.compile(quantize_by_search, fullgraph=True, backend="aot_eager")
    assert_same_quantized(compiled(weight, None, importance), quantize_by_search(*arguments))


MISTAKES = [
    (lambda w: quantize_by_search(w.tolist()), TypeError, "weight must be a torch.Tensor, not list"),
    (lambda w: search_global_scale(w.double()), TypeError, "weight must be .* not torch.float64"),
    (lambda w: quantize_by_search(w[:, :24]), ValueError, "multiple of 16"),
    (lambda w: quantize_by_search(w, 0.0), ValueError, "positive, finite and normal"),
    (lambda w: quantize_by_search(w, None, [1.0] * 32), TypeError, "floating-point tensor, not list"),
    (lambda w: quantize_by_search(w, None, w[0].long()), TypeError, "not torch.int64"),
    (lambda w: quantize_by_search(w, None, w[:, 0]), ValueError, r"has shape \(4,\), .* need \(32,\)"),
    (
        lambda w: quantize_by_search(w, None, w[0].to("meta")),
        ValueError,
        "meta device, which holds no values",
    ),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(torch.randn(4, 32))


@each_dtype
@pytest.mark.parametrize("scale", [None, 1.0, 0.003, FLOAT32.tiny, 1e36, 0.0, -1.0, torch.nan])
def test_the_kernel_matches_the_reference(cuda, dtype, scale):
    blocks = torch.cat([hard_values(dtype), torch.randn(4096, 16).to(dtype)])
    weight = blocks[len(blocks) % 8 :].view(-1, 128)
    g = search_global_scale(weight) if scale is None else torch.tensor(scale)
    for importance in (None, odd_importance()):
        actual = quantize_by_search(weight.cuda(), g.cuda(), importance)
        assert_same_quantized(actual, reference.quantize_by_search(weight, g, importance))


def test_a_graph_follows_new_weights_and_importance(cuda):
    weight, importance = torch.randn(130, 80, device=cuda), torch.zeros(80, device=cuda)
    quantize_by_search(weight, None, importance)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = quantize_by_search(weight, None, importance)
    weight.normal_(), importance.uniform_()
    graph.replay()
    assert_same_quantized(actual, quantize_by_search(weight.cpu(), None, importance.cpu()))


def test_the_self_test_notices_a_kernel_that_ignores_importance(cuda, monkeypatch):
    assert conversions.check_search()[0]
    right = launch.quantize_by_search
    monkeypatch.setattr(launch, "quantize_by_search", lambda x, scale, importance: right(x, scale, None))
    passed, detail = conversions.check_search()
    assert not passed and "importance=True" in detail
