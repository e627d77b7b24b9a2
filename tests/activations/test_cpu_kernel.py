import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gcu_checks import assert_accurate, hard_inputs, upstream

from gcu_zoo.activations.kernels import kernel_name, run_kernel

ROOT = Path(__file__).parents[2]
if not shutil.which("cc"):
    pytest.importorskip("gcu_zoo.activations._cpu_kernel", reason="no C compiler")

from gcu_zoo.activations.cpu_kernel import INSTRUCTION_SETS, THREADED, CpuKernel  # noqa: E402

each_dtype = pytest.mark.parametrize("dtype", CpuKernel.dtypes)


@pytest.fixture(params=["AVX512", "AVX2", "baseline"])
def kernel(request):
    if request.param not in INSTRUCTION_SETS:
        pytest.skip(f"this CPU lacks {request.param}")
    return CpuKernel(request.param)


@each_dtype
def test_accuracy_at_every_magnitude(kernel, dtype):
    x = hard_inputs(dtype)
    for grad in upstream(x), torch.ones_like(x):
        assert_accurate(x, run_kernel(kernel, x, None), run_kernel(kernel, x, grad), grad)


def test_every_bf16_number_is_the_fp32_result_rounded(kernel):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    for grad in None, upstream(x), x.flip(0):
        expected = run_kernel(kernel, x.float(), None if grad is None else grad.float()).bfloat16()
        torch.testing.assert_close(run_kernel(kernel, x, grad), expected, rtol=0, atol=0, equal_nan=True)


@each_dtype
def test_nan_and_infinity_give_nan_and_spare_their_neighbours(kernel, dtype):
    x = torch.tensor([1, math.nan, 1, math.inf, 1, -math.inf] * 50, dtype=dtype)
    for grad in None, torch.ones_like(x):
        assert torch.equal(run_kernel(kernel, x, grad).isnan(), ~x.isfinite())


@each_dtype
@pytest.mark.parametrize("count", [1, 15, 127, 128, 129, 32767, 32768, 32769, 100_003])
@pytest.mark.parametrize("threads", [1, 3])
def test_any_split_gives_the_same_bits_and_stays_in_bounds(kernel, dtype, count, threads):
    x = hard_inputs(dtype, 25_000)
    grad = upstream(x)
    expected, out = run_kernel(kernel, x, grad), torch.full_like(x, 7)
    part = slice(1, count + 1)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        kernel(x[part], grad[part], out[part])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(out[part], expected[part])
    assert out[0] == 7 and (out[count + 1 :] == 7).all()


def test_it_is_chosen_automatically():
    assert kernel_name(torch.device("cpu")) == CpuKernel().name
    assert kernel_name(torch.device("cpu"), torch.float64) == "plain"


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="no instruction set"):
        run_kernel(CpuKernel("AVX1024"), torch.ones(3), None)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_it_runs_on_the_threads_of_torch_and_obeys_its_capability():
    script = """
import os, torch
from gcu_zoo import gcu
from gcu_zoo.activations.kernels import kernel_name
x = torch.empty(10**6)
threads = lambda: len(os.listdir("/proc/self/task"))
torch.set_num_threads(3)
before = threads()
gcu(x)
started = threads()
x.relu()
print(started > before, threads() == started, kernel_name(x.device))
"""
    env = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert THREADED
    assert done.stdout == "True True C, baseline\n", done.stderr


def test_the_build_succeeds_without_a_compiler(tmp_path):
    pytest.importorskip("setuptools")
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "CC": "false"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "failed" in done.stderr
    assert not list(tmp_path.rglob("*.so"))
