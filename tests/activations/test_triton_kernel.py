import math
import os
import subprocess
import sys

import pytest
import torch
from gcu_checks import assert_accurate, assert_function_accurate, hard_inputs, upstream

from gcu_zoo import gcu
from gcu_zoo.activations.kernels import kernel_name

triton = pytest.importorskip("triton")

from gcu_zoo.activations import triton_kernel  # noqa: E402

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

INTERPRET = """
import sys, torch
from gcu_zoo.activations.kernels import run_kernel
from gcu_zoo.activations.triton_kernel import TritonKernel
kernel, cases = TritonKernel(), torch.load(sys.argv[1]).items()
results = {k: (x, run_kernel(kernel, x, None), run_kernel(kernel, x, g), g) for k, (x, g) in cases}
torch.save(results, sys.argv[1])
"""
CASES = {
    "every magnitude": lambda dtype: hard_inputs(dtype, 4000),
    "near only": lambda dtype: torch.linspace(-8100, 8100, 5001).to(dtype),
    "channels last": lambda dtype: torch.linspace(-9, 9, 210).to(dtype).view(2, 5, 7, 3).permute(0, 3, 1, 2),
    "strided": lambda dtype: torch.linspace(-9, 9, 210).to(dtype)[::3],
}


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    """Results from Triton's interpreter. It needs its own process, as Triton reads the switch on import."""
    cases = {**CASES, "not finite": lambda dtype: torch.tensor([1, math.nan, math.inf, -math.inf]).to(dtype)}
    inputs = {(case, name): make(dtype) for case, make in cases.items() for name, dtype in DTYPES.items()}
    path = tmp_path_factory.mktemp("triton") / "cases.pt"
    torch.save({key: (x, upstream(x)) for key, x in inputs.items()}, path)
    subprocess.run(
        [sys.executable, "-c", INTERPRET, path], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True
    )
    return torch.load(path)


@each_dtype
@pytest.mark.parametrize("case", CASES)
def test_accuracy_in_the_interpreter(interpreted, case, dtype):
    assert_accurate(*interpreted[case, dtype])


@each_dtype
def test_nan_and_infinity_in_the_interpreter(interpreted, dtype):
    _, value, x_grad, _ = interpreted["not finite", dtype]
    assert value.isnan().tolist() == x_grad.isnan().tolist() == [False, True, True, True]


@each_dtype
@pytest.mark.parametrize("chip", [80, 90, 100])
@pytest.mark.parametrize("name", ["forward_kernel", "backward_kernel"])
def test_it_compiles_ahead_of_time(name, chip, dtype, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(triton_kernel, name)
    pointers = dict.fromkeys(kernel.arg_names[:-2], f"*{dtype}")
    signature = {**pointers, "count": "i64", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": triton_kernel.BLOCK})
    compiled = triton.compile(source, target=GPUTarget("cuda", chip, 32))
    assert compiled.asm["cubin"]
    # The hardware's own sine and cosine are wrong for large inputs.
    assert "cos.approx" not in compiled.asm["ptx"] and "sin.approx" not in compiled.asm["ptx"]


@needs_gpu
@each_dtype
@pytest.mark.parametrize("case", CASES)
def test_accuracy_on_each_gpu(case, dtype):
    for index in range(torch.cuda.device_count()):
        x = CASES[case](DTYPES[dtype]).cuda(index)
        assert kernel_name(x.device, x.dtype) == "Triton"
        assert_function_accurate(gcu, x)


@needs_gpu
def test_more_elements_than_int32_counts():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    x = torch.ones(2**31 + 5, dtype=torch.float16, device="cuda")
    assert gcu(x)[-10:].tolist() == pytest.approx([math.cos(1)] * 10, abs=1e-3)
