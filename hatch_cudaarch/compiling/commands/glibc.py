"""Let a toolkit compile on a glibc that is newer than the toolkit.

Recent glibc declares C23's `sinpi`, `cospi` and `rsqrt`. CUDA declared them long before, without
`noexcept`, and no .cu file compiles with both declarations. A wrapper that comes before glibc's header
on the search path makes it leave its C23 functions out.
"""

from __future__ import annotations

from ...runtime.targets import Version

WRAPPED_HEADER = "bits/mathcalls.h"
_SWITCH = "__GLIBC_USE_IEC_60559_FUNCS_EXT_C23"


def wrapper_header(first_clashing_glibc: Version) -> str:
    """The header tests the version itself, because a compiler such as conda's brings its own glibc."""
    return f"""\
#pragma push_macro("{_SWITCH}")
#if __GLIBC_PREREQ({first_clashing_glibc.major}, {first_clashing_glibc.minor})
#undef {_SWITCH}
#define {_SWITCH} 0
#endif
#include_next <{WRAPPED_HEADER}>
#pragma pop_macro("{_SWITCH}")
"""
