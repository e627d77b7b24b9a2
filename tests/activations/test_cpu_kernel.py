import math
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from gcu_checks import (
    assert_accurate,
    assert_matched_accurate,
    hard_inputs,
    run_gcu,
    slope,
    some_constants,
    upstream,
)

from gcu_zoo.activations.curves import GROWING_COSINE
from gcu_zoo.activations.kernels import kernel_name

ROOT = Path(__file__).parents[2]
if not shutil.which("cc"):
    pytest.importorskip("gcu_zoo.activations._cpu_kernel", reason="no C compiler")

from gcu_zoo.activations.cpu_kernel import INSTRUCTION_SETS, THREADED, CpuKernel  # noqa: E402

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
SLOPE = GROWING_COSINE.derivative


@pytest.fixture(params=["AVX512", "AVX2", "baseline"])
def kernel(request):
    if request.param not in INSTRUCTION_SETS:
        pytest.skip(f"this CPU lacks {request.param}")
    return CpuKernel(request.param)


@each_dtype
def test_accuracy_at_every_magnitude(kernel, dtype):
    x = hard_inputs(dtype)
    for grad in upstream(x), torch.ones_like(x):
        assert_accurate(x, run_gcu(kernel, x, None), run_gcu(kernel, x, grad), grad)


EVERY_BF16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


def test_every_bf16_number_is_within_a_rounding_and_a_little(kernel):
    x = EVERY_BF16[EVERY_BF16.isfinite()]
    exact, grad = x.double(), upstream(x)
    little = (2e-4 + 1e-7 * exact.abs()).clamp(max=1e-3)
    for upstream_grad, expected in (None, exact * exact.cos()), (grad, grad * slope(exact)):
        error = (run_gcu(kernel, x, upstream_grad) - expected).abs()
        assert (error <= 2**-8 * expected.abs() + little * exact.abs().clamp(min=1)).all()
    # The usual inputs keep their relative accuracy, even beside the zeros of the cosine.
    usual = x[x.abs() <= 10]
    torch.testing.assert_close(
        run_gcu(kernel, usual, None).double(), usual * usual.double().cos(), rtol=1.05 * 2**-8, atol=0
    )


def test_matched_bf16_is_the_nearest_to_the_fp32_result_and_its_slope_is_close(kernel):
    x, constants = EVERY_BF16[EVERY_BF16.abs() < 1e30][:50_000].view(-1, 5), some_constants(5)
    wide = run_gcu(kernel, x.float(), None, constants)
    assert torch.equal((run_gcu(kernel, x, None, constants) - wide).abs(), (wide.bfloat16() - wide).abs())
    (a, b, c, _), grad = constants, upstream(x)
    wide = run_gcu(kernel, x.float(), grad.float(), constants)
    little = 2e-4 * (a * c * grad).abs() * (a * x + b).abs().clamp(min=1)
    assert ((run_gcu(kernel, x, grad, constants) - wide).abs() <= 2**-8 * wide.abs() + little).all()


@pytest.mark.parametrize("count", [100, 40_000])
def test_a_job_is_done_again_on_each_turn(kernel, count):
    x = torch.linspace(-1, 1, count)
    expected = run_gcu(kernel, run_gcu(kernel, run_gcu(kernel, x, None), None), None)
    kernel(GROWING_COSINE, x, None, x, turns=3)
    assert torch.equal(x, expected)


def test_far_inputs_are_found_at_every_size(kernel):
    sizes = torch.cat([torch.linspace(6000, 17_000, 500), torch.logspace(4, 38, 500)])
    x = torch.zeros(2000, 1024)  # Each has a stretch to itself, so that no other gives it away.
    x[:, 5] = torch.cat([sizes, -sizes])
    assert_accurate(x, run_gcu(kernel, x, None), run_gcu(kernel, x, torch.ones_like(x)), torch.ones_like(x))


# (channels, run): on either side of a vector, a block and the length at which the table gives way to runs.
LAYOUTS = [(1, 1), (1, 50), (2, 1), (3, 1), (16, 1), (127, 1), (129, 1), (1001, 1), (3, 3), (5, 31), (5, 32)]
LAYOUTS += [(7, 33), (2, 49), (3, 128), (3, 129), (2, 1025), (255, 1), (256, 1), (258, 1), (29, 9)]


@each_dtype
@pytest.mark.parametrize(("channels", "run"), LAYOUTS)
def test_each_element_gets_the_constants_of_its_channel(kernel, dtype, channels, run):
    constants = some_constants(channels)
    for batch in 1, 1 + 600 // (channels * run) * 2:
        x = upstream(torch.empty(batch, channels, run, dtype=dtype)) * 6
        x.view(-1)[7::300] = 20_000
        grad = upstream(x).flip(1)
        results = (run_gcu(kernel, x, each, constants, -2) for each in (None, grad))
        assert_matched_accurate(x, *results, grad, constants, -2)


def test_matching_holds_at_every_magnitude(kernel):
    x, constants = hard_inputs(), torch.tensor([[1.0], [0], [1], [0]])
    value, x_grad = (run_gcu(kernel, x, grad, constants) for grad in (None, upstream(x)))
    assert_matched_accurate(x, value, x_grad, upstream(x), constants, -1)
    far = x.abs() > 8192
    assert_accurate(x[far], value[far], x_grad[far], upstream(x)[far])


@each_dtype
@pytest.mark.parametrize("run", [1, 40])
def test_a_constant_that_is_nan_spoils_its_channel_only(kernel, dtype, run):
    constants = some_constants(5)
    # CUDA makes this NaN, which a careless rounding to bf16 turns into zero.
    constants.view(torch.int32).fill_diagonal_(0x7FFFFFFF)
    spoilt = run_gcu(kernel, torch.ones(2, 5, run, dtype=dtype), None, constants, -2).isnan()
    assert spoilt[:, :4].all() and not spoilt[:, 4].any()


@each_dtype
def test_nan_and_infinity_give_nan_and_spare_their_neighbours(kernel, dtype):
    x = torch.tensor([1, math.nan, 1, math.inf, 1, -math.inf] * 50, dtype=dtype)
    for grad in None, torch.ones_like(x):
        assert torch.equal(run_gcu(kernel, x, grad).isnan(), ~x.isfinite())


@cache
def long_input(dtype):
    x = hard_inputs(dtype, 10_000).clamp(-1e30, 1e30)
    return x, upstream(x)


@each_dtype
@pytest.mark.parametrize(
    ("count", "threads"), [(1, 1), (15, 1), (127, 1), (128, 1), (129, 1), (32767, 3), (32768, 2), (40_003, 3)]
)
@pytest.mark.parametrize("run", [None, 1, 5, 49, 1001])
def test_any_split_gives_the_same_bits_and_stays_in_bounds(kernel, dtype, count, threads, run):
    x, grad = long_input(dtype)
    matching = (some_constants(7), run) if run else ()
    expected, out = torch.empty_like(x), torch.full_like(x, 7)
    kernel(SLOPE, x[1:], grad[1:], expected[1:], *matching)
    part = slice(1, count + 1)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        kernel(SLOPE, x[part], grad[part], out[part], *matching)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(out[part], expected[part])
    assert out[0] == 7 and (out[count + 1 :] == 7).all()


def test_it_is_chosen_automatically():
    assert kernel_name(torch.device("cpu")) == CpuKernel().name
    assert kernel_name(torch.device("cpu"), torch.float16) == "plain"


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="no instruction set"):
        run_gcu(CpuKernel("AVX1024"), torch.ones(3), None)


@pytest.mark.slow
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
    pytest.importorskip("setuptools", minversion="77")
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "CC": "false"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "failed" in done.stderr
    assert not list(tmp_path.rglob("*.so"))
