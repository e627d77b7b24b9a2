import math
import os
import subprocess
import sys

import pytest
import torch
from gcu_checks import (
    assert_accurate,
    assert_function_accurate,
    assert_matched_accurate,
    hard_inputs,
    some_constants,
    upstream,
)

from gcu_zoo import GCU, gcu
from gcu_zoo.activations import curves
from gcu_zoo.activations.kernels import kernel_name
from gcu_zoo.activations.matched import Matched

triton = pytest.importorskip("triton")

from gcu_zoo.activations import triton_kernel  # noqa: E402

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

INTERPRET = """
import sys, torch
from gcu_zoo.activations import curves
from gcu_zoo.activations.kernels import run_kernel
from gcu_zoo.activations.triton_kernel import TritonKernel
kernel, cases = TritonKernel(), torch.load(sys.argv[1]).items()
results = {
    key: (
        x,
        run_kernel(kernel, curves.GROWING_COSINE, x, None, *matching),
        run_kernel(kernel, curves.GROWING_COSINE.derivative, x, grad, *matching),
        grad,
        *matching,
    )
    for key, (x, grad, *matching) in cases
}
x = torch.linspace(-30, 30, 1001, dtype=torch.float64)
for name in "GROWING_COSINE", "SINE_SQUARED", "NCU", "DSU":
    curve, results[name] = getattr(curves, name), []
    for order in range(6):
        results[name].append([run_kernel(kernel, curve, x.to(kind), None) for kind in (x.dtype, torch.float)])
        curve = curve.derivative
torch.save(results, sys.argv[1])
"""
CASES = {
    "every magnitude": lambda dtype: hard_inputs(dtype, 4000),
    "near only": lambda dtype: torch.linspace(-8100, 8100, 5001).to(dtype),
    "channels last": lambda dtype: torch.linspace(-9, 9, 210).to(dtype).view(2, 5, 7, 3).permute(0, 3, 1, 2),
    "strided": lambda dtype: torch.linspace(-9, 9, 210).to(dtype)[::3],
}
# A shape, with the number of channels and their axis. Runs are shorter than a block, as long, and longer.
MATCHED_CASES = {
    "tokens": ((2, 300, 7), 7, -1),
    "more channels than a block": ((2, 1500), 1500, -1),
    "small maps": ((9, 5, 7, 7), 5, -3),
    "maps of a block": ((2, 2, 32, 32), 2, -3),
    "large maps": ((2, 2, 1500), 2, -2),
    "one column for all": ((3, 700), 1, -1),
}


def matched_case(case, dtype):
    shape, channels, axis = MATCHED_CASES[case]
    x = upstream(torch.empty(shape, dtype=dtype)) * 6
    x.view(-1)[1100] = 7000
    return x, upstream(x).flip(0), some_constants(channels), axis


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    """Results from Triton's interpreter. It needs its own process, as Triton reads the switch on import."""
    cases = {**CASES, "not finite": lambda dtype: torch.tensor([1, math.nan, math.inf, -math.inf]).to(dtype)}
    inputs = {(case, name): make(dtype) for case, make in cases.items() for name, dtype in DTYPES.items()}
    path = tmp_path_factory.mktemp("triton") / "cases.pt"
    matched = {
        (case, name): matched_case(case, dtype) for case in MATCHED_CASES for name, dtype in DTYPES.items()
    }
    torch.save({key: (x, upstream(x)) for key, x in inputs.items()} | matched, path)
    subprocess.run(
        [sys.executable, "-c", INTERPRET, path], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True
    )
    return torch.load(path)


@each_dtype
@pytest.mark.parametrize("case", CASES)
def test_accuracy_in_the_interpreter(interpreted, case, dtype):
    assert_accurate(*interpreted[case, dtype])


@each_dtype
@pytest.mark.parametrize("case", MATCHED_CASES)
def test_matched_accuracy_in_the_interpreter(interpreted, case, dtype):
    assert_matched_accurate(*interpreted[case, dtype])


@pytest.mark.parametrize("name", ["GROWING_COSINE", "SINE_SQUARED", "NCU", "DSU"])
def test_every_kind_of_curve_and_order_in_the_interpreter(interpreted, name):
    curve, x = getattr(curves, name), torch.linspace(-30, 30, 1001, dtype=torch.float64)
    for double, single in interpreted[name]:
        torch.testing.assert_close(double, curve.formula(x), rtol=1e-13, atol=1e-12)
        torch.testing.assert_close(single.double(), curve.formula(x.float().double()), rtol=1e-5, atol=2e-5)
        curve = curve.derivative


@each_dtype
def test_nan_and_infinity_in_the_interpreter(interpreted, dtype):
    _, value, x_grad, _ = interpreted["not finite", dtype]
    assert value.isnan().tolist() == x_grad.isnan().tolist() == [False, True, True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "dtype", "curve", "has_grad"),
    [
        (80, "fp16", curves.GROWING_COSINE, False),
        (90, "bf16", curves.GROWING_COSINE.derivative, True),
        (100, "fp32", curves.GROWING_COSINE.derivative.derivative, True),
        (90, "fp64", curves.GROWING_COSINE.derivative.derivative, True),
        (90, "fp32", curves.SINE_SQUARED, False),
        (90, "fp16", curves.NCU, True),
        (90, "fp32", curves.SSU, False),
        (80, "fp64", curves.DSU.derivative.derivative.derivative, True),
    ],
)
def test_it_compiles_ahead_of_time(chip, dtype, curve, has_grad, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    numbers = dict(zip(["KIND", "A", "B", "C", "D", "OMEGA"], triton_kernel.compiled_in(curve), strict=True))
    constants = numbers | ({} if has_grad else {"grad_ptr": None})
    compiled = assert_compiles("curve_kernel", chip, dtype, {"count": "i64"}, constants)
    if curve.kind == curves.SINC and dtype == "fp64":
        assert "3.1415926535897931" in compiled.asm["ttir"]  # π has not been through fp32.


# At a launch Triton makes an integer 1 a constant, and gives any other the narrowest type that holds it.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "dtype", "run", "channels"),
    [(80, "fp16", "constexpr", 24), (90, "bf16", "i32", 64), (100, "fp32", "i64", 1)],
)
@pytest.mark.parametrize("name", ["matched_forward_kernel", "matched_backward_kernel"])
def test_the_matched_kernels_compile_ahead_of_time(name, chip, dtype, run, channels, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"CHANNELS": channels} | ({"run": 1} if run == "constexpr" else {})
    assert_compiles(name, chip, dtype, {"constants_ptr": "*fp32", "count": "i32", "run": run}, constants)


def assert_compiles(name, chip, dtype, types, constants):
    from triton.backends.compiler import GPUTarget

    kernel, constants = getattr(triton_kernel, name), {**constants, "BLOCK": triton_kernel.BLOCK}
    signature = dict.fromkeys(kernel.arg_names, f"*{dtype}") | types | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", chip, 32))
    assert compiled.asm["cubin"]
    # The hardware's own sine and cosine are wrong for large inputs.
    assert "cos.approx" not in compiled.asm["ptx"] and "sin.approx" not in compiled.asm["ptx"]
    return compiled


@needs_gpu
@each_dtype
@pytest.mark.parametrize("case", CASES)
def test_accuracy_on_each_gpu(case, dtype):
    for index in range(torch.cuda.device_count()):
        x = CASES[case](DTYPES[dtype]).cuda(index)
        assert kernel_name(x.device, x.dtype) == "Triton"
        assert_function_accurate(gcu, x)


@needs_gpu
@each_dtype
@pytest.mark.parametrize("case", MATCHED_CASES)
def test_matched_accuracy_on_a_gpu(case, dtype):
    x, grad, constants, axis = matched_case(case, DTYPES[dtype])
    x = x.cuda().requires_grad_()
    value = Matched(GCU(), constants, axis).cuda()(x)
    assert_matched_accurate(x, value, *torch.autograd.grad(value, x, grad.cuda()), grad, constants, axis)


@needs_gpu
def test_more_elements_than_int32_counts():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    x = torch.ones(2**31 + 5, dtype=torch.float16, device="cuda")
    assert gcu(x)[-10:].tolist() == pytest.approx([math.cos(1)] * 10, abs=1e-3)
