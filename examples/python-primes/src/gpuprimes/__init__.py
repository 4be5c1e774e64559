"""Count primes on the GPU."""

from ._cudaarch import load


def count_below(limit: int) -> int:
    """How many primes are less than `limit`."""
    return int(load("_primes").count_below(limit))
