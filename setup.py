"""The optional C extension. Everything else is in pyproject.toml."""

import sys
import sysconfig

from setuptools import Extension, setup

# The range reduction needs each operation rounded as written, whatever CFLAGS says.
FLAGS = ["/O2"] if sys.platform == "win32" else ["-O3", "-fno-fast-math", "-ffp-contract=off"]

setup(
    ext_modules=[
        Extension(
            "gcu_zoo.activations._cpu_kernel",
            ["gcu_zoo/activations/_cpu_kernel.c"],
            depends=["gcu_zoo/activations/_gcu_loops.h", "gcu_zoo/activations/_curve_loops.h"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=FLAGS,
            libraries=[] if sys.platform == "win32" else ["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    # Free-threaded Python has no limited API, so there the extension is left out.
    options={}
    if sysconfig.get_config_var("Py_GIL_DISABLED")
    else {"bdist_wheel": {"py_limited_api": "cp311"}},
)
