"""The C extension, for dense CPU tensors. Importing this fails where the extension wasn't built."""

import ctypes
from importlib import import_module

import torch
from torch import Tensor

from gcu_zoo.activations.curves import GROWING_COSINE, Curve
from gcu_zoo.compat.torch_internals import extension_file

_extension = import_module("gcu_zoo.activations._cpu_kernel")

INSTRUCTION_SETS = [name for name in ("AVX512", "AVX2", "baseline") if _extension.supports(name)]


def _share_torch_threads() -> bool:
    """Hand the extension the OpenMP runtime that torch links to, under whatever name."""
    try:
        library = ctypes.CDLL(extension_file())
        functions = library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads
    except (OSError, AttributeError):
        return False
    _extension.use_openmp(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
    return True


THREADED = _share_torch_threads()
_TUNED, _MULTIPLY_ADDS = 4, 5  # These kinds stand for the loops of _gcu_loops.h, and for `multiply_adds`.


class CpuKernel:
    # These are in the order of the C code's enum.
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float64)

    def __init__(self, instruction_set: str | None = None) -> None:
        """By default it uses the instruction set that torch uses, and so obeys ATEN_CPU_CAPABILITY."""
        capability = torch.backends.cpu.get_cpu_capability()
        self.instruction_set = instruction_set or (
            capability if capability in INSTRUCTION_SETS else "baseline"
        )
        self.name = f"C, {self.instruction_set}" + ("" if THREADED else ", one thread")

    def multiply_adds(self, count: int) -> None:
        """Do so many in fp32, as fast as the processor can. That is the least that a kernel can take."""
        threads = torch.get_num_threads()
        _extension.run(self.instruction_set, 0, 0, 0, count, 0, threads, _MULTIPLY_ADDS, 0, 0, 0, 1, 1)

    def __call__(
        self,
        curve: Curve,
        x: Tensor,
        grad: Tensor | None,
        out: Tensor,
        constants: Tensor | None = None,
        run: int = 1,
        turns: int = 1,
    ) -> None:
        is_tuned = x.dtype is not torch.float64 and curve is (
            GROWING_COSINE if grad is None else GROWING_COSINE.derivative
        )
        if x.dtype is torch.bfloat16 and not is_tuned:  # Only the tuned loops read bf16.
            wide = torch.empty_like(out, dtype=torch.float32)
            self(curve, x.float(), None if grad is None else grad.float(), wide)
            out.copy_(wide)
            return
        _extension.run(
            self.instruction_set,
            x.data_ptr(),
            0 if grad is None else grad.data_ptr(),
            out.data_ptr(),
            x.numel(),
            self.dtypes.index(x.dtype),
            torch.get_num_threads(),
            _TUNED if is_tuned else curve.kind,
            curve.packed.buffer_info()[0],
            0 if constants is None else constants.data_ptr(),
            0 if constants is None else constants.shape[1],
            run,
            turns,
        )
