"""Time and peak memory of saving and loading checkpoints, beside transformers on the unquantized one."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import tempfile
from functools import partial
from pathlib import Path

import cudaarch_nvfp4 as nvfp4
import torch
import transformers
from common import heading, table_row
from whole_models import DEVICE, MODELS, random_model, seconds


def host_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def load(name: str, what: str, folder: Path, is_ours: bool) -> None:
    transformers.logging.disable_progress_bar()
    # Imports and CUDA's own memory are no part of loading.
    nvfp4.quantize_model(random_model(name, num_hidden_layers=1, vocab_size=16), include="k_proj")
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    # This resets the peak that Linux reports.
    Path("/proc/self/clear_refs").write_text("5")
    before, models = host_bytes("VmRSS"), []
    theirs = partial(transformers.AutoModelForCausalLM.from_pretrained, device_map=DEVICE)
    from_pretrained = partial(nvfp4.from_pretrained, device=DEVICE) if is_ours else theirs
    time = seconds(lambda: models.append(from_pretrained(folder)), 1)
    sizes = models[0].get_memory_footprint(), host_bytes("VmHWM") - before, torch.cuda.max_memory_allocated()
    table_row(name, what, time, *(each / 1e9 for each in sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--layers", type=int, default=8, help="of each model; the files go to a temporary folder"
    )
    layers = parser.parse_args().layers
    transformers.logging.disable_progress_bar()
    columns = ("model", "task", "seconds", "the model, GB", "the host's peak", "the GPU's peak")
    heading(f"Models of {layers} layers", *columns, device=DEVICE)
    for name in MODELS:
        with tempfile.TemporaryDirectory() as temporary:
            plain, packed = Path(temporary, "plain"), Path(temporary, "packed")
            model = random_model(name, num_hidden_layers=layers)
            table_row(
                name, "save bf16", seconds(partial(model.save_pretrained, plain, max_shard_size="5GB"), 1)
            )
            nvfp4.quantize_model(model)
            table_row(
                name, "save NVFP4", seconds(partial(model.save_pretrained, packed, max_shard_size="5GB"), 1)
            )
            del model
            gc.collect()
            for case in (
                ("transformers loads bf16", plain, False),
                ("load bf16 as NVFP4", plain, True),
                ("load NVFP4", packed, True),
            ):
                process = multiprocessing.get_context("spawn").Process(target=load, args=(name, *case))
                process.start()
                process.join()
                if process.exitcode:
                    raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
