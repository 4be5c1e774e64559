"""Let a toolkit compile on a C library that is newer than it.

glibc 2.41 added C23's sinpi and cospi, and 2.42 its rsqrt. CUDA had them long before, without `noexcept`,
so no .cu file compiles with both declarations. A header in front of glibc's leaves its C23 functions out.
"""

from __future__ import annotations

from ..runtime import Version

WRAPPED_HEADER = "bits/mathcalls.h"
# The CUDA release that mended each clash, and the glibc that began it.
_CLASHES = {Version(13, 0): Version(2, 41), Version(13, 2): Version(2, 42)}
_SWITCH = "__GLIBC_USE_IEC_60559_FUNCS_EXT_C23"


def wrapper_header(cuda: Version) -> str | None:
    """None for a release that needs none. The header tests the version, as a compiler may bring its glibc."""
    glibc = min((began for mended, began in _CLASHES.items() if cuda < mended), default=None)
    if glibc is None:
        return None
    return f"""\
#pragma push_macro("{_SWITCH}")
#if __GLIBC_PREREQ({glibc.major}, {glibc.minor})
#undef {_SWITCH}
#define {_SWITCH} 0
#endif
#include_next <{WRAPPED_HEADER}>
#pragma pop_macro("{_SWITCH}")
"""
