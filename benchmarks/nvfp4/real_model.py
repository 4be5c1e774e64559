"""flan-t5-small before and after quantize_model: memory, loss, and its weights through the kernels."""

from __future__ import annotations

import argparse
import copy
from typing import Any

import cudaarch_nvfp4 as nvfp4
import torch
from common import cold_copies, gpu_microseconds, heading, table_row
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

PAIRS = [
    ("Translate to German: The house is small and old.", "Das Haus ist klein und alt."),
    ("Translate to German: We are going to the station tomorrow.", "Wir gehen morgen zum Bahnhof."),
    ("Translate to German: I would like a glass of water.", "Ich möchte ein Glas Wasser."),
    ("Translate to German: The children are playing in the garden.", "Die Kinder spielen im Garten."),
    ("Translate to French: The weather is very nice today.", "Il fait très beau aujourd'hui."),
    ("Translate to French: My brother works in a hospital.", "Mon frère travaille dans un hôpital."),
    ("Translate to French: This book is too long.", "Ce livre est trop long."),
    ("Translate to English: Der Zug kommt um acht Uhr an.", "The train arrives at eight o'clock."),
    ("Translate to English: Nous avons perdu nos clés.", "We have lost our keys."),
    ("Is this review positive or negative? The soup was cold and the waiter was rude.", "negative"),
    ("Is this review positive or negative? A lovely film that I would watch again.", "positive"),
    ("The bridge was built in 1932 and is made of steel. What is the bridge made of?", "steel"),
    ("The shop opens at nine and closes at five. When does the shop close?", "five"),
    ("Fix the grammar: She go to school every days.", "She goes to school every day."),
    ("Write a sentence with the words dog, ball, park.", "A dog is playing with a ball in the park."),
    (
        "Summarize: Heavy rain fell all night, so the river rose and the road was closed.",
        "Rain closed the road.",
    ),
]
MATRICES = [
    "encoder.block.0.layer.0.SelfAttention.q",
    "encoder.block.4.layer.1.DenseReluDense.wi_0",
    "decoder.block.7.layer.2.DenseReluDense.wo",
    "lm_head",
]


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.double() - exact.double()).norm() / exact.double().norm())


def equals_reference(weight: Tensor) -> bool:
    ours, reference = nvfp4.quantize(weight), nvfp4.quantize(weight.cpu())
    pairs = [
        *zip(ours.state_dict().values(), reference.state_dict().values(), strict=True),
        (nvfp4.dequantize(ours), nvfp4.dequantize(reference)),
    ]
    return all(torch.equal(a.cpu().float(), b.float()) for a, b in pairs)


def measure_matrix(name: str, weight: Tensor) -> None:
    q = nvfp4.quantize(weight)
    error = relative_error(nvfp4.dequantize(q, torch.float32), weight)
    time = gpu_microseconds(lambda w: nvfp4.quantize(w, q.global_scale), cold_copies(weight))
    shape = " x ".join(map(str, weight.shape))
    table_row(f"`{name}`", shape, f"{error:.1%}", time, f"{(weight.nbytes + q.nbytes) / time / 1000:.0f}")


def measure_model(name: str, model: Any, tokenizer: Any, layers: int, size: int) -> None:
    """Score one pair at a time, so that every product has few rows and uses the fused kernel."""
    total, tokens = 0.0, 0
    for prompt, answer in PAIRS:
        batch = tokenizer(prompt, text_target=answer, return_tensors="pt").to("cuda")
        logits, labels = model(**batch).logits[0].float(), batch["labels"][0]
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        tokens += len(labels)
    generated = model.generate(**tokenizer(PAIRS[0][0], return_tensors="pt").to("cuda"), max_new_tokens=20)
    sample = tokenizer.decode(generated[0], skip_special_tokens=True)
    table_row(name, layers, size / 1e6, f"{total / tokens:.3f}", sample)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google/flan-t5-small", help="its name, or a folder")
    source = parser.parse_args().model
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.bfloat16).cuda().eval()

    heading("Real weights", "matrix", "shape", "error", "quantize, microseconds", "GB/s")
    for name in MATRICES:
        measure_matrix(name, model.get_submodule(name).weight.detach())
    weights = [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    print(
        f"\n{sum(map(equals_reference, weights))} of {len(weights)} matrices equal the reference bit for bit"
    )

    heading("The whole model", "weights", "layers converted", "MB", "loss", "first answer")
    measure_model("bf16", model, tokenizer, 0, sum(parameter.nbytes for parameter in model.parameters()))
    for name, lm_head in {"NVFP4": False, "NVFP4, `lm_head=True`": True}.items():
        quantized = copy.deepcopy(model)
        report = nvfp4.quantize_model(quantized, lm_head=lm_head)
        measure_model(name, quantized, tokenizer, len(report.converted), report.bytes_after)


if __name__ == "__main__":
    main()
