# The build hook writes _cudaarch.py, a copy of this module. The stub lets mypy check a bare checkout.
from hatch_cudaarch.runtime import *  # noqa: F403
