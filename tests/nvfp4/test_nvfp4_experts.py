"""Stacks of experts, their stored form, and routed_linear."""

from pathlib import Path

import cudaarch_nvfp4 as nvfp4
import pytest
import torch
from cudaarch_nvfp4._operations import gradients, launch, operators
from nvfp4_helpers import (
    FORMATS,
    assert_same_bits,
    assert_same_quantized,
    each_dtype,
    exact_values,
    relative_error,
)
from safetensors.torch import load, load_file, save


def random_experts(count, rows, cols, device="cpu"):
    sizes = torch.logspace(-1, 1, count, device=device).view(-1, 1, 1)
    return nvfp4.quantize_experts(torch.randn(count, rows, cols, device=device) * sizes)


def routes(tokens, count, each, device="cpu"):
    return torch.rand(tokens, count, device=device).topk(each).indices


def check_routed(x, experts, ids, bias=None):
    """Compare each expert's rows with float64, so that a small expert cannot hide behind a large one."""
    actual = nvfp4.routed_linear(x, experts, ids, bias)
    assert (actual.shape, actual.dtype) == ((*ids.shape, experts.shape[1]), x.dtype)
    inputs = x if x.ndim > ids.ndim else x.unsqueeze(-2).expand(*ids.shape, -1)
    for index in ids.unique().tolist():
        own = ids == index
        if not 0 <= index < len(experts):
            assert not actual[own].any()
            continue
        exact = inputs[own].double() @ exact_values(experts[index]).double().T
        exact += 0 if bias is None else bias[index]
        bound = torch.finfo(x.dtype).eps + x.shape[-1] ** 0.5 * torch.finfo(torch.float32).eps
        assert relative_error(actual[own], exact) <= bound, index
    return actual


@each_dtype
@pytest.mark.parametrize("cols", [48, 544])
@pytest.mark.parametrize("tokens", [1, 6, 200])
def test_shared_and_own_inputs(device, dtype, cols, tokens):
    experts, ids = random_experts(9, 130, cols, device), routes(tokens, 9, 3, device)
    bias = torch.randn(9, 130, device=device).to(dtype)
    check_routed(torch.randn(tokens, cols, device=device).to(dtype), experts, ids, bias)
    check_routed(torch.randn(tokens, 3, cols, device=device).to(dtype), experts, ids.int())


@pytest.mark.parametrize(
    ("count", "each", "rows", "cols"), [(128, 8, 1536, 2048), (512, 10, 256, 512), (9000, 2, 16, 32)]
)
@pytest.mark.parametrize("tokens", [1, 8, 64, 3000])
def test_many_experts_give_the_same_bits_on_every_run(cuda, count, each, rows, cols, tokens):
    experts, ids = random_experts(count, rows, cols, cuda), routes(tokens, count, each, cuda)
    x = torch.randn(tokens, cols, dtype=torch.bfloat16, device=cuda)
    first = check_routed(x, experts, ids)
    assert all(torch.equal(nvfp4.routed_linear(x, experts, ids), first) for _ in range(5))


@each_dtype
@pytest.mark.parametrize("tokens", [2, 300])
def test_an_id_outside_the_stack_gives_zeros(device, dtype, tokens):
    ids = torch.tensor([-1, 4, 2**32 + 1, -(2**40), 1, 1], device=device).repeat(tokens, 1)
    x, bias = (torch.randn(shape, device=device).to(dtype) for shape in ((tokens, 64), (4, 40)))
    check_routed(x, random_experts(4, 40, 64, device), ids, bias)


def test_unused_experts_are_not_read(device):
    experts, x = random_experts(4, 40, 64, device), torch.randn(50, 64, dtype=torch.bfloat16, device=device)
    experts.scales[2].view(torch.uint8).fill_(0x7F)
    experts.global_scale[0] = float("nan")
    check_routed(x, experts, torch.tensor([1, 3], device=device).expand(50, 2))


def test_any_leading_dimensions_and_views(device):
    experts, ids = random_experts(5, 40, 64, device), routes(24, 5, 4, device).view(2, 12, 4)
    values = torch.randn(2, 12, 4, 129, dtype=torch.bfloat16, device=device)[..., 1::2]
    check_routed(values[:, :, 0], experts, ids[..., ::2], values[0, :5, 0, :40])
    check_routed(values.transpose(0, 1), experts, ids.transpose(0, 1))
    check_routed(values[0, 0, 0], experts, ids[0, 0])
    check_routed(values[0, :, 0], experts, ids[0, :, 0])


@pytest.mark.parametrize(
    ("tokens", "each", "rows", "cols"), [(0, 2, 8, 64), (3, 0, 8, 64), (3, 2, 0, 64), (3, 2, 8, 0)]
)
def test_products_of_nothing(device, tokens, each, rows, cols):
    x, bias = (
        torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((tokens, cols), (2, rows))
    )
    out = nvfp4.routed_linear(x, random_experts(2, rows, cols, device), routes(tokens, 2, each, device), bias)
    assert_same_bits(out, torch.ones(tokens, each, rows, dtype=x.dtype))


def mixture(x, router, up, down):
    weights, ids = (x @ router).softmax(-1).topk(2)
    return nvfp4.routed_linear(nvfp4.routed_linear(x, up, ids).relu(), down, ids), weights


def mixture_inputs(tokens, device):
    x, router = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((tokens, 64), (64, 6)))
    return x, router / 8, random_experts(6, 96, 64, device), random_experts(6, 64, 96, device)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_without_graph_breaks(device, dynamic):
    torch.compiler.reset()

    def both(x, up, down, ids):
        return nvfp4.routed_linear(nvfp4.routed_linear(x, up, ids).relu(), down, ids)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(both, fullgraph=True, dynamic=dynamic, backend=backend)
    for tokens in (3, 100):
        x, _, up, down = mixture_inputs(tokens, device)
        ids = routes(tokens, 6, 2, device)
        assert_same_bits(compiled(x, up, down, ids), both(x, up, down, ids))


@pytest.mark.parametrize("tokens", [2, 100])
def test_a_graph_follows_new_routes(cuda, tokens):
    x, *weights = mixture_inputs(tokens, cuda)
    mixture(x, *weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual, _ = mixture(x, *weights)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same_bits(actual, mixture(x, *weights)[0])


def test_the_operators_and_autocast(device):
    x, _, up, _ = mixture_inputs(4, device)
    ids, parts = routes(4, 6, 2, device), (up.data, up.scales.view(torch.uint8), up.global_scale)
    bias = x.new_ones(6, 96, requires_grad=True)
    for operator, arguments in [
        (operators.routed_linear, (x, None, ids, *parts)),
        (operators.routed_linear, (x.clone().requires_grad_(), bias, ids, *parts)),
        (gradients.route_gradients, (x.new_ones(4, 2, 96), ids, *parts)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(nvfp4.routed_linear(x.float(), up, ids), nvfp4.routed_linear(x, up, ids))


def check_gradients(product, x, experts, ids):
    """Compare with autograd in float64. Ids outside the stack must pass nothing back, not even NaN."""
    x, bias = x.requires_grad_(), x.new_ones(experts.shape[:2], requires_grad=True)
    inside = ((ids >= 0) & (ids < len(experts)))[..., None]
    upstream = torch.randn(*ids.shape, experts.shape[1], device=x.device).to(x.dtype)
    actual = torch.autograd.grad(product(x, experts, ids, bias), (x, bias), upstream.where(inside, torch.nan))

    wide = [each.detach().double().requires_grad_() for each in (x, bias)]
    chosen = ids.clamp(0, len(experts) - 1)
    weights = torch.stack([exact_values(each) for each in experts]).double()[chosen]
    inputs = wide[0] if x.ndim > ids.ndim else wide[0].unsqueeze(-2)
    exact = (weights * inputs.unsqueeze(-2)).sum(-1) + wide[1][chosen]
    expected = torch.autograd.grad(exact, wide, upstream.double() * inside)
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, x.dtype)
        assert relative_error(found, wanted) <= torch.finfo(x.dtype).eps + 1e-6
        assert not found[wanted == 0].any()


@each_dtype
@pytest.mark.parametrize("id_type", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(2, 9, 64), (2, 9, 3, 64)], ids=["shared", "own"])
def test_gradients_for_x_and_bias(device, dtype, id_type, shape):
    # A token may name one expert twice, and no token names the last.
    ids = torch.randint(-1, 4, (2, 9, 3), device=device, dtype=id_type)
    ids[0, 0] = torch.tensor([5, torch.iinfo(id_type).max, torch.iinfo(id_type).min])
    x = torch.randn(shape, device=device).to(dtype)
    check_gradients(nvfp4.routed_linear, x, random_experts(5, 40, 64, device), ids)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_gradients(device, dynamic):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(nvfp4.routed_linear, fullgraph=True, dynamic=dynamic, backend=backend)
    for tokens in (3, 50):
        x, _, up, _ = mixture_inputs(tokens, device)
        check_gradients(compiled, x, up, routes(tokens, 6, 2, device) - 1)


def test_backward_dequantizes_each_named_expert_once(device, monkeypatch):
    x, _, up, _ = mixture_inputs(20, device)
    out = nvfp4.routed_linear(x.requires_grad_(), up, torch.tensor([4, 1, -1], device=device).expand(20, 3))
    module, seen = launch if device == "cuda" else nvfp4.reference, []
    dequantize = module.dequantize
    monkeypatch.setattr(module, "dequantize", lambda q, dtype: seen.append(q) or dequantize(q, dtype))
    out.sum().backward()
    for q, index in zip(seen, (1, 4), strict=True):
        assert_same_quantized(q, up[index])


@pytest.mark.parametrize(("tokens", "each"), [(0, 2), (3, 0)])
def test_gradients_of_nothing(device, tokens, each):
    x, bias = (torch.ones(shape, device=device, requires_grad=True) for shape in ((tokens, 64), (2, 8)))
    experts, ids = random_experts(2, 8, 64, device), routes(tokens, 2, each, device)
    nvfp4.routed_linear(x, experts, ids, bias).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x)) and torch.equal(bias.grad, torch.zeros_like(bias))


def test_a_gradient_for_the_experts_scales_is_refused():
    x, _, up, _ = mixture_inputs(4, "cpu")
    up.global_scale.requires_grad_()
    with pytest.raises(RuntimeError, match="Only linear and routed_linear have one, for their x and bias"):
        nvfp4.routed_linear(x, up, routes(4, 6, 2)).sum().backward()


def test_a_stack_holds_its_experts_bit_for_bit(device):
    weights = torch.randn(4, 130, 80, device=device) * torch.rand(4, 1, 1, device=device)
    given = [nvfp4.quantize(weight, None, *each) for weight, each in zip(weights, FORMATS, strict=True)]
    for experts in (nvfp4.QuantizedExperts.stack(given), nvfp4.quantize_experts(weights)):
        assert (experts.shape, len(experts)) == (weights.shape, 4)
        for expert, weight in zip(experts.to("cpu"), weights, strict=True):
            assert_same_quantized(expert, nvfp4.quantize(weight))


def test_the_stored_form_round_trips():
    experts = random_experts(3, 130, 80)
    read = nvfp4.QuantizedExperts.from_state_dict(load(save(experts.state_dict("mlp."))), "mlp.")
    for pair in zip(read, experts, strict=True):
        assert_same_quantized(*pair)


def test_format_2_still_opens():
    """The file is a record of what users have stored. Never write it again."""
    stored = load_file(Path(__file__).with_name("format-2.safetensors"))
    experts = nvfp4.QuantizedExperts.from_state_dict(stored, "experts.")
    assert_same_bits(
        torch.stack([nvfp4.dequantize(each, torch.float32) for each in experts]), stored["values"]
    )


def test_each_experts_scales_are_checked():
    state = random_experts(3, 8, 32).state_dict()
    state["nvfp4_global_scale"][1] = 0
    with pytest.raises(ValueError, match=r"nvfp4_global_scale\[1\] gives a global scale of 0"):
        nvfp4.QuantizedExperts.from_state_dict(state)
    state["nvfp4_data"][1] = 0
    read = nvfp4.QuantizedExperts.from_state_dict(state)
    assert read.global_scale[1] == 1 and not nvfp4.dequantize(read[1]).any()


Experts = nvfp4.QuantizedExperts
MISTAKES = [
    (lambda x, e, ids: nvfp4.routed_linear(x, e[0], ids), TypeError, "not QuantizedTensor: make them with"),
    (lambda x, e, ids: nvfp4.linear(x, e), TypeError, "QuantizedTensor, not .*QuantizedExperts"),
    (
        lambda x, e, ids: nvfp4.routed_linear(x, e, ids.float()),
        TypeError,
        "int64 or int32.*not torch.float32",
    ),
    (lambda x, e, ids: nvfp4.routed_linear(x, e, [0, 1]), TypeError, "not list"),
    (lambda x, e, ids: nvfp4.routed_linear(x, e, ids[:3]), ValueError, r"with ids of \(3, 2\)"),
    (lambda x, e, ids: nvfp4.routed_linear(x, e, ids[None]), ValueError, r"x must be \[..., K\] or"),
    (lambda x, e, ids: nvfp4.routed_linear(x[:, :16], e, ids), ValueError, r"cannot multiply \(4, 16\)"),
    (lambda x, e, ids: nvfp4.routed_linear(x, e, ids.to("meta")), ValueError, "cpu and meta: move"),
    (lambda x, e, ids: nvfp4.routed_linear(x, e, ids, x[0, :8]), ValueError, r"shape \(3, 8\)"),
    (lambda x, e, ids: nvfp4.routed_linear(x, e, ids, x[:3, :8].half()), TypeError, "pass bias.to"),
    (lambda x, e, ids: nvfp4.quantize_experts(x), ValueError, r"\[experts, N, K\], not \(4, 32\)"),
    (lambda x, e, ids: Experts.stack([]), ValueError, "at least one expert"),
    (lambda x, e, ids: Experts.stack([x]), TypeError, "use quantize_experts"),
    (lambda x, e, ids: Experts.stack([e[0], nvfp4.quantize(x)]), ValueError, r"expert 1 is \(4, 32\)"),
    (lambda x, e, ids: Experts(e.data, e.scales[0], e.global_scale), ValueError, "stack arranges them"),
    (lambda x, e, ids: Experts(e.data[0], e.scales, e.global_scale), ValueError, r"\[experts, N, K / 2\]"),
    (lambda x, e, ids: e.to(torch.float16), TypeError, "use dequantize"),
    (lambda x, e, ids: Experts.from_state_dict(e[0].state_dict()), ValueError, "QuantizedTensor.from_state"),
    (
        lambda x, e, ids: nvfp4.QuantizedTensor.from_state_dict(e.state_dict()),
        ValueError,
        "Experts.from_state",
    ),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(torch.randn(4, 32), random_experts(3, 8, 32), routes(4, 3, 2))
