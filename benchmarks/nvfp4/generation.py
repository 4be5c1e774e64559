"""Whole models in transformers, in bf16 and converted: converting, decoding and reading a prompt.

Each model has its own process, so that all compile at once. They then take turns on the GPU.
"""

from __future__ import annotations

import argparse
import multiprocessing
from collections.abc import Callable
from typing import Any

import cudaarch_nvfp4 as nvfp4
import torch
import transformers
from common import heading, table_row
from whole_models import MODELS, random_model, seconds

PROMPT, NEW_TOKENS = 256, 128


def print_profile(call: Callable[[], object], tokens: int) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
    total = sum(each.device_time_total for each in kernels)
    print(f"  {total / tokens:.0f} microseconds of kernels for each token")
    for each in kernels[:16]:
        print(
            f"  {each.device_time_total / tokens:7.1f} {each.count / tokens:6.1f} x {each.key[:110]}",
            flush=True,
        )


@torch.no_grad()
def measure(name: str, is_converted: bool, profiles: bool, built: Any, turn: Any, ready: Any) -> None:
    transformers.logging.set_verbosity_error()
    with turn:
        model = random_model(name)
        conversion = f"{seconds(lambda: nvfp4.quantize_model(model), 1):.2f}" if is_converted else ""
        torch.cuda.empty_cache()
    built.wait()
    size = f"{torch.cuda.memory_allocated() / 1e9:.1f}"
    prompt = torch.randint(1000, (1, PROMPT), device="cuda")
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT + NEW_TOKENS)

    def generate(count: int, **options: object) -> None:
        cache.reset()
        model.generate(prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False, **options)

    def milliseconds_for_each_token(**options: object) -> float:
        short, long = (
            seconds(lambda count=count: generate(count, **options), 3) for count in (8, NEW_TOKENS)
        )
        return (long - short) / (NEW_TOKENS - 8) * 1e3

    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    for _ in range(3):
        generate(8, past_key_values=cache)
        compiled(prompt, use_cache=False, logits_to_keep=1)
    ready.wait()
    with turn:
        times = (
            milliseconds_for_each_token(past_key_values=cache),
            seconds(lambda: compiled(prompt, use_cache=False, logits_to_keep=1), 9) * 1e3,
            (seconds(lambda: generate(24), 3) - seconds(lambda: generate(4), 3)) / 20 * 1e3,
            seconds(lambda: generate(1, past_key_values=cache), 9) * 1e3,
        )
        table_row(
            name, "NVFP4" if is_converted else "bf16", size, conversion, *(f"{each:.2f}" for each in times)
        )
        if profiles:
            print_profile(lambda: generate(NEW_TOKENS, past_key_values=cache), NEW_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help="the models, of: " + "; ".join(MODELS))
    parser.add_argument("--profile", action="store_true", help="also list the kernels of generating")
    arguments = parser.parse_args()
    columns = ("a token, compiled", "the prompt, compiled", "a token, eager", "the prompt, eager")
    title = f"Milliseconds in transformers {transformers.__version__}"
    heading(title, "model", "weights", "GB", "converting, seconds", *columns)
    context = multiprocessing.get_context("spawn")
    cases = [(name, is_converted) for is_converted in (True, False) for name in arguments.names]
    shared = (
        context.Barrier(len(cases), timeout=300),
        context.Lock(),
        context.Barrier(len(cases), timeout=600),
    )
    processes = [context.Process(target=measure, args=(*case, arguments.profile, *shared)) for case in cases]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
