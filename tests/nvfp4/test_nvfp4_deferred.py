"""Deferred tensors, which trace the rows of a checkpoint through a library's rearranging."""

from types import SimpleNamespace

import pytest
import torch
from cudaarch_nvfp4._checkpoints.deferred import Deferred

KEEPING_ROWS = {
    "stack and join": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=1),
    "split": lambda a, b: torch.cat([a, b]).chunk(3)[1].contiguous(),
    "interleave": lambda a, b: torch.stack([a, b], dim=1).reshape(24, 16),
    "rotary permutation": lambda a, b: a.view(2, 3, 2, 16).transpose(1, 2).reshape(12, 16),
    "transpose": lambda a, b: torch.stack([a, b]).mT.contiguous(),
    "cast": lambda a, b: b[2:9].to("cpu", torch.float64),
}
BREAKING_ROWS = {
    "join columns": lambda a, b: torch.cat([a, b], dim=1),
    "cut columns": lambda a, b: a[:, :8],
    "permute columns": lambda a, b: a.view(12, 2, 8).transpose(1, 2).reshape(12, 16),
    "merge rows": lambda a, b: a.reshape(6, 32),
    "add plain rows": lambda a, b: torch.cat([a, torch.ones(2, 16)]),
}


def deferred(values):
    return Deferred.of(SimpleNamespace(shape=values.shape, values=values.clone), values.dtype)


@pytest.mark.parametrize("name", KEEPING_ROWS | BREAKING_ROWS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_values_and_rows_follow_the_steps(name, mode):
    steps, matrices = (KEEPING_ROWS | BREAKING_ROWS)[name], torch.randn(2, 12, 16)
    with mode():
        result, expected = steps(*map(deferred, matrices)), steps(*matrices)
        assert torch.equal(result.read(), expected)
        row_map = result.row_map()
    if name in BREAKING_ROWS:
        assert row_map is None
        return
    rows, numbers = torch.cat([source.values() for source in row_map.sources]), row_map.numbers
    along = numbers.stride().index(0)
    assert torch.equal(rows[numbers.select(along, 0)], expected.movedim(along, -1).float())


def test_a_write_through_a_view_lasts():
    values = torch.randn(12, 16)
    parameter = torch.nn.Parameter(deferred(values).double())
    with torch.no_grad():
        parameter[3].zero_()
    values[3] = 0
    assert torch.equal(parameter.read(), values.double())
