"""Whole models in transformers, in bf16 and converted: converting, decoding and reading a prompt.

Each model has its own process, so that all compile at once. They then take turns on the GPU.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import cudaarch_nvfp4 as nvfp4
import torch
import transformers
from common import heading, table_row
from whole_models import MODELS, random_model, seconds

PROMPT, NEW_TOKENS, ROUNDS = 256, 128, 5
# The second has half of its layers, so that all four models fit one H100.
LAYERS = {"Llama 8B": 32, "Qwen3-30B-A3B": 24}


def print_profile(call: Callable[[], object], tokens: int) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
    total = sum(each.device_time_total for each in kernels)
    ours = sum(each.device_time_total for each in kernels if "nvfp4::" in each.key)
    print(
        f"  {total / tokens:.0f} microseconds of kernels for each token, {ours / tokens:.0f} of them in ours"
    )
    for each in kernels[:10]:
        print(
            f"  {each.device_time_total / tokens:7.1f} {each.count / tokens:6.1f} x {each.key[:110]}",
            flush=True,
        )


@torch.no_grad()
def measure(name: str, is_converted: bool, profiles: bool, barrier: Any, turn: Any) -> None:
    transformers.logging.set_verbosity_error()
    with turn:
        model = random_model(name, num_hidden_layers=LAYERS[name])
        conversion = f"{seconds(lambda: nvfp4.quantize_model(model), 1):.2f}" if is_converted else ""
        torch.cuda.empty_cache()
    barrier.wait()
    size = f"{torch.cuda.memory_allocated() / 1e9:.1f}"
    prompt = torch.randint(1000, (1, PROMPT), device="cuda")
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT + NEW_TOKENS)

    def generate(count: int, **options: object) -> None:
        cache.reset()
        model.generate(prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False, **options)

    def each_token(count: int, **options: object) -> float:
        short, long = (seconds(partial(generate, each, **options), 1) for each in (2, count))
        return (long - short) / (count - 2)

    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    timings = (
        partial(each_token, NEW_TOKENS, past_key_values=cache),
        partial(seconds, partial(compiled, prompt, use_cache=False, logits_to_keep=1)),
        partial(each_token, 12),
        partial(seconds, partial(generate, 1, past_key_values=cache), 3),
    )
    # The first round compiles. Then all use one core in turn, so that a drifting host affects all alike.
    rounds = [[timing() for timing in timings]]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for _ in range(ROUNDS):
        barrier.wait()
        with turn:
            rounds.append([timing() for timing in timings])
    barrier.wait()
    with turn:
        times = (f"{statistics.median(each) * 1e3:.2f}" for each in zip(*rounds[1:], strict=True))
        table_row(name, "NVFP4" if is_converted else "bf16", size, conversion, *times)
        if profiles:
            print_profile(partial(generate, NEW_TOKENS, past_key_values=cache), NEW_TOKENS)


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
    shared = context.Barrier(len(cases), timeout=600), context.Lock()
    processes = [context.Process(target=measure, args=(*case, arguments.profile, *shared)) for case in cases]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
