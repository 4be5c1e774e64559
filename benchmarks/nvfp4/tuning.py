"""Time the plans for the tuned shapes, and fit the constants of _products/costs.py to them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from functools import partial

import cudaarch_nvfp4 as nvfp4
import torch
from cudaarch_nvfp4._format.matrix import Matrix
from cudaarch_nvfp4._operations import matmul
from cudaarch_nvfp4._products import choice, costs
from cudaarch_nvfp4._products.plan import HOPPER, Plan, Product, Routing
from cudaarch_nvfp4._self_test.timing import copies_to_exceed_cache, gpu_microseconds
from scipy.optimize import least_squares
from shapes import TUNED, TUNED_MIXTURES

BATCHES = (1, 12, 24, 48, 64, 80, 104, 128, 192, 256, 384, 500, 1000)
TOKENS = (1, 2, 4, 8, 16, 32, 64, 160, 400, 1200)
# A plan that is expected to take this much longer than the best of its kernel is not worth timing.
HOPELESS = 1.3
DEVICE = matmul.device_at(0)
# This is CU_DEVICE_ATTRIBUTE_CLOCK_RATE, in kilohertz.
CLOCKS_PER_MICROSECOND = DEVICE.library.device_attribute(13) / 1000
Timings = dict[Plan, float]


def promising(product: Product) -> list[Plan]:
    estimates = {plan: choice.estimate(DEVICE, plan) for plan in choice.plans(DEVICE, product)}

    def best_rival(plan: Plan) -> float:
        """The portable kernels must be fitted even where this GPU would not choose them."""
        is_hopper = plan.kernel.family == HOPPER
        return min(time for other, time in estimates.items() if is_hopper or other.kernel.family != HOPPER)

    return [plan for plan, time in estimates.items() if time < HOPELESS * best_rival(plan)]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def measure() -> Iterator[Timings]:
    for rows, cols in (shape for shapes in TUNED.values() for shape in shapes):
        weight = random(rows, cols)
        copies = [nvfp4.quantize(weight) for _ in range(copies_to_exceed_cache(rows * cols))]
        for x in (random(batch, cols) for batch in BATCHES):
            plans = promising(Product("BFloat16", len(x), Matrix(rows, cols, swizzled=True)))
            yield {
                plan: gpu_microseconds(partial(matmul.run_plan, DEVICE, plan, x), copies) for plan in plans
            }
    for mixture in TUNED_MIXTURES.values():
        for rows, cols, has_own_inputs in mixture.layers:
            experts = nvfp4.quantize_experts(random(mixture.experts, rows, cols))
            routing = Routing(mixture.experts, 1 if has_own_inputs else mixture.per_token, True)
            for tokens in TOKENS:
                routes = list(torch.rand(16, tokens, mixture.experts).topk(mixture.per_token).indices.cuda())
                product = Product("BFloat16", routes[0].numel(), Matrix(rows, cols, swizzled=True), routing)
                x = random(product.batch // routing.routes_per_token, cols)
                runs = {
                    plan: partial(matmul.run_plan, DEVICE, plan, x, experts, None)
                    for plan in promising(product)
                }
                yield {plan: gpu_microseconds(run, routes) for plan, run in runs.items()}


def fit(family: str, products: list[Timings]) -> costs.Costs:
    """Plans count for more the nearer they are to the fastest, since only those can be chosen."""
    samples = []
    for timings in products:
        own = {plan: time for plan, time in timings.items() if plan.kernel.family == family}
        for plan, time in own.items():
            placement = DEVICE.place(plan.kernel, plan.splits, costs.busy_thread_blocks(plan))
            samples.append((plan, placement, time * CLOCKS_PER_MICROSECOND, (min(own.values()) / time) ** 4))

    def errors(values: list[float]) -> list[float]:
        trial = costs.Costs(*map(float, values))
        return [
            weight * math.log(costs.clocks(plan, DEVICE.limits, placement, trial) / clocks)
            for plan, placement, clocks, weight in samples
        ]

    start = list(costs.COSTS[family])
    found = least_squares(errors, start, bounds=(0, math.inf), x_scale="jac", loss="soft_l1", f_scale=0.03)
    return costs.Costs(*(float(f"{max(each, 0.001):.3g}") for each in found.x))


def report(title: str, products: list[Timings]) -> None:
    ratios = [each[min(each, key=partial(choice.estimate, DEVICE))] / min(each.values()) for each in products]
    mean, worst = statistics.geometric_mean(ratios), max(ratios)
    print(f"{title}: the chosen plans take {mean:.3f} times as long as the fastest, and at worst {worst:.2f}")


if __name__ == "__main__":
    products = list(measure())
    report("Now", products)
    for family in sorted({plan.kernel.family for timings in products for plan in timings}):
        costs.COSTS[family] = fit(family, products)
        print(f"    {family.upper()}: Costs{tuple(costs.COSTS[family])},")
    report("With these", products)
