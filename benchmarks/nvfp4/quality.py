"""How far a converted language model's predictions are from the unquantized one's. It needs no GPU."""

from __future__ import annotations

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import cudaarch_nvfp4 as nvfp4
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQUENCES, LENGTH = 8, 512
# Every Python has its language reference, which is unlike the text that is scored.
CALIBRATION_TEXT = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "types")).split())


def sequences(tokenizer: Any, text: str) -> Tensor:
    tokens = tokenizer(text, truncation=True, max_length=SEQUENCES * LENGTH).input_ids
    if len(tokens) < SEQUENCES * LENGTH:
        raise SystemExit(f"the text has {len(tokens)} tokens, and {SEQUENCES * LENGTH} are needed")
    return torch.tensor(tokens).view(SEQUENCES, 1, LENGTH)


def predictions(model: Any, tokens: Tensor) -> Tensor:
    return torch.cat([model(each.to(model.device)).logits for each in tokens]).log_softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, of which the first 4,096 tokens are scored")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device)
    tokens = sequences(tokenizer, " ".join(arguments.text.read_text(encoding="utf-8").split()))
    calibration = list(sequences(tokenizer, CALIBRATION_TEXT))
    exact = predictions(model, tokens)

    def print_row(name: str, found: Tensor) -> None:
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        loss = -found[:, :-1].gather(-1, tokens[:, 0, 1:, None].to(found.device)).mean()
        print(f"| {name} | {divergence:.3f} | {loss.exp():.1f} |", flush=True)

    print("| weights | KL | perplexity |\n|---|---|---|")
    print_row("unquantized", exact)
    for name, options in {
        "`search=False`": {"search": False},
        "the default": {},
        "`calibration`": {"calibration": calibration},
        "`calibration`, `activations=True`": {"calibration": calibration, "activations": True},
    }.items():
        converted = copy.deepcopy(model)
        nvfp4.quantize_model(converted, **options)
        print_row(name, predictions(converted, tokens))


if __name__ == "__main__":
    main()
