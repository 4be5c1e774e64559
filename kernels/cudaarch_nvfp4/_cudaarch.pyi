# The build hook generates _cudaarch.py from these modules. This stub lets mypy check a bare checkout.
from hatch_cudaarch.runtime.loader import *  # noqa: F403
