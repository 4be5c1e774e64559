"""The modules in which transformers holds a layer's experts as 3-D parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .module import PackedModule

DOWN = "down_proj"
# Most checkpoints hold each expert's part of a parameter as these linear layers.
STORED_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), DOWN: (DOWN,)}


def first_projection(module: Any) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def bias_of(module: Any, projection: str) -> Tensor | None:
    return getattr(module, f"{projection}_bias") if getattr(module, "has_bias", False) else None


class PackedExperts(PackedModule):
    """Experts of a class that transformers decorates with `use_experts_implementation`.

    The static methods also take a module that is not converted yet, which calibration needs.
    """

    @staticmethod
    def routes(module: Any, hidden_states: Tensor, *rest: Any, **named: Any) -> tuple[Tensor, Tensor]:
        """Return the tokens and the ids of their experts, given the arguments of `forward`."""
        return hidden_states, rest[0] if rest else named["top_k_index"]

    @staticmethod
    def activate(module: Any, projected: Tensor) -> Tensor:
        activated: Tensor = module._apply_gate(projected) if module.has_gate else module.act_fn(projected)
        return activated

    def apply_experts(self, x: Tensor, ids: Tensor) -> Tensor:
        """Return each expert's output, with a row for each id."""
        first = first_projection(self)
        projected = self.packed(first).route(x, ids, bias_of(self, first))
        hidden = self.activate(self, projected.flatten(0, 1))
        return self.packed(DOWN).route(hidden.reshape(*ids.shape, hidden.shape[1]), ids, bias_of(self, DOWN))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        outputs = self.apply_experts(hidden_states, top_k_index)
        if getattr(self, "has_post_expert_norm", False):
            outputs = self._apply_post_expert_norm(outputs.flatten(0, 1), top_k_index.flatten()).view_as(
                outputs
            )
        return (outputs * top_k_weights.unsqueeze(-1)).sum(dim=1).to(hidden_states.dtype)


class PackedLlama4Experts(PackedExperts):
    """Llama 4 gives each expert a copy of all tokens, with zeros for those that were routed elsewhere."""

    @staticmethod
    def routes(module: Any, hidden_states: Tensor, *rest: Any, **named: Any) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, module.hidden_size)
        ids = torch.arange(len(x), device=x.device) // (len(x) // module.num_experts)
        # Without a bias, zeros give zeros. So does the id -1, which reads no weights.
        return x, torch.where(x.any(dim=1), ids, -1).unsqueeze(1)

    @staticmethod
    def activate(module: Any, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, dim=-1)
        activated: Tensor = module.act_fn(gate) * up
        return activated

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        return self.apply_experts(*self.routes(self, hidden_states)).squeeze(1)
