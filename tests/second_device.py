"""Finds a tensor on the wrong device, on a machine without a GPU.

    @on_second_device
    def test_something(device, tmp_path):
        model = nn.Linear(2, 2).to(device)

The device keeps its values on the CPU, but refuses what CUDA refuses: an operation on tensors of two
devices, and a CPU generator. torch can't forget a device, so the test runs in a forked process, which may
also call `torch.set_default_device`. Where there is a real GPU, the test gets that.
"""

import functools
import inspect
import multiprocessing
import traceback

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "second"
aten = torch.ops.aten
_INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
# torch's own versions of these allocate an empty tensor and then resize it, which a wrapper can't follow.
_FACTORIES = "empty", "empty_strided", "arange", "linspace", "logspace", "eye", "randperm", "tril_indices"


class _Remote(torch.Tensor):
    """A tensor of the second device. Its values are in `local`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset(), "dtype": local.dtype}
        remote = cls._make_wrapper_subclass(cls, local.shape, device=f"{NAME}:0", **layout)
        remote.local = local
        return remote

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, *args, **(kwargs or {}))

    def __tensor_flatten__(self):
        """With its inverse below, this lets `Module.to` move a parameter in place, as it does for CUDA."""
        return ["local"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return _Remote(inner["local"])

    def __getitem__(self, index):
        """torch would copy a list to the device without passing through the dispatcher."""
        return super().__getitem__(torch.tensor(index, device="cpu") if isinstance(index, list) else index)

    def __repr__(self):
        return f"{self.local} on {NAME}"

    def __format__(self, spec):
        return format(self.local, spec)

    def __reduce_ex__(self, protocol):
        return self.local.detach().__reduce_ex__(protocol)

    def tolist(self):
        return self.local.tolist()


def _check_devices(operation, args, kwargs):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation} on the {NAME} device was given a CPU generator")
    if operation.overloadpacket is aten.copy_:
        return
    if operation.overloadpacket in _INDEXING and isinstance(args[0], _Remote):
        args = args[0], *args[2:]  # The indices may stay on the CPU.
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    # A CPU tensor without axes counts as a number.
    if any(tensor.ndim and not isinstance(tensor, _Remote) for tensor in tensors):
        raise RuntimeError(f"{operation} expected all tensors to be on the same device, not {NAME} and cpu")


def _compute(operation, *args, **kwargs):
    _check_devices(operation, args, kwargs)
    leaves_device = torch.device(kwargs.get("device") or NAME).type != NAME
    local_args, local_kwargs = tree_map_only(_Remote, lambda remote: remote.local, (args, kwargs))
    if kwargs.get("device") is not None and not leaves_device:
        local_kwargs["device"] = torch.device("cpu")
    if operation is aten.convolution_overrideable.default:
        result = aten.convolution(*local_args)
    elif operation is aten.convolution_backward_overrideable.default:
        result = aten.convolution_backward(*local_args[:3], [local_args[0].shape[1]], *local_args[3:])
    else:
        result = operation(*local_args, **local_kwargs)
    if leaves_device:
        return result
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]

    def wrap(local):
        if operation._schema.is_mutable:
            for tensor in given:
                if getattr(tensor, "local", tensor) is local and tensor.shape == local.shape:
                    return tensor
        # A view of an ordinary tensor is an ordinary tensor, even under inference mode.
        with torch.inference_mode(local.is_inference()):
            return _Remote(local)

    return tree_map_only(torch.Tensor, wrap, result)


class _Backend(getattr(backend_registration, "_DummyBackendModule", object)):
    """What `torch.cuda` is to a GPU. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self, device=None):
        pass


def _register():
    """Add the device to this process, for as long as the returned libraries live."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    # autograd has no thread for this device if it ran before the fork, so it must stay in the caller's.
    in_this_thread = torch.autograd.set_multithreading_enabled(False)
    torch.autograd._engine_run_backward = in_this_thread(torch.autograd._engine_run_backward)
    everything, factories = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_compute, "PrivateUse1")
    for name in _FACTORIES:
        packet = getattr(aten, name)
        for operation in (getattr(packet, overload) for overload in packet.overloads()):
            if any(argument.name == "device" for argument in operation._schema.arguments):
                factories.impl(operation, functools.partial(_compute, operation), "PrivateUse1")

    # These two copy Python's numbers to the device without passing through the dispatcher.
    def by_way_of_the_cpu(create):
        def created(data, *args, device=None, **kwargs):
            if isinstance(data, torch.Tensor):
                return create(data, *args, device=device, **kwargs)
            return create(data, *args, device="cpu", **kwargs).to(device or torch.empty(0).device)

        return created

    torch.tensor, torch.as_tensor = by_way_of_the_cpu(torch.tensor), by_way_of_the_cpu(torch.as_tensor)
    _Remote.new_tensor = lambda self, data, dtype=None: torch.tensor(data, dtype=dtype or self.dtype).to(NAME)
    return everything, factories


def on_second_device(test):
    """Decorate a test that takes `device`, beside its fixtures. Put pytest's marks above this."""

    def in_child(fixtures, report):
        try:
            _libraries = _register()
            test(device=torch.device(NAME, 0), **fixtures)
            report.send(None)
        except BaseException:
            report.send(traceback.format_exc())

    @functools.wraps(test)
    def run(**fixtures):
        if torch.cuda.is_available():
            try:
                return test(device=torch.device("cuda", 0), **fixtures)
            finally:
                torch.set_default_device(None)
        if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
            pytest.skip("this torch can't add a device from Python")
        forking = multiprocessing.get_context("fork")
        outcome, report = forking.Pipe(duplex=False)
        child = forking.Process(target=in_child, args=(fixtures, report))
        child.start()
        report.close()
        failure = outcome.recv()
        child.join()
        if failure:
            pytest.fail(failure, pytrace=False)

    signature = inspect.signature(test)
    fixtures = [parameter for name, parameter in signature.parameters.items() if name != "device"]
    run.__signature__ = signature.replace(parameters=fixtures)
    return run
