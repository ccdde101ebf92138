"""A device that computes on the CPU, and refuses what a GPU refuses: tensors of two devices in one
operation, and NumPy. torch cannot forget a backend, so this is for a process of its own.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from minrank.training.fitting import _Trainer

_setup_privateuseone_for_python_backend("pretend")
GPU = torch.device("pretend", 0)
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        with torch.inference_mode(False):  # Such a tensor cannot be a view of an ordinary one.
            made = cls._make_wrapper_subclass(
                cls, values.shape, dtype=values.dtype, device=GPU, **layout
            )
        made.held = values
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *layout):
        return OnGpu(inner["held"])

    def __reduce_ex__(self, protocol):
        return self.held.clone().__reduce_ex__(protocol)

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.held.tolist()


def _run(func, args, kwargs):
    if func.overloadpacket is aten.to:  # Only in inference mode does it come whole.
        with _Factories():
            return func.decompose(*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    reads, place = any(isinstance(own, OnGpu) for own in tensors), kwargs.get("device")
    writes = place.type == GPU.type if place else reads
    if not reads and not writes:
        return func(*args, **kwargs)
    if func.overloadpacket in _INDEXING and isinstance(args[0], OnGpu):
        tensors = [own for own in args[2:] if isinstance(own, torch.Tensor)]  # Any indices will do.
    if reads and func is not aten.copy_.default:
        stray = [own for own in tensors if not isinstance(own, OnGpu) and own.ndim]
        if stray or kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    plain, options = tree_map_only(OnGpu, lambda own: own.held, (args, kwargs))
    found = func(*plain, **(options | {"device": torch.device("cpu")} if place else options))
    if func is aten.copy_.default:
        return args[0]
    if not writes or found is None:
        return found
    found = tree_map_only(torch.Tensor, OnGpu, found)
    return return_and_correct_aliasing(func, args, kwargs, found) if reads else found


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


# torch.tensor and indexing by a list pass by any mode.
_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: OnGpu(torch.empty_strided(size, stride, dtype=dtype)),
    "PrivateUse1",
)
_library.impl("_copy_from", lambda source, to, _=False: to.held.copy_(source), "PrivateUse1")


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def _trainer(**options):
    place = {"accelerator": _Accelerator(), "strategy": SingleDeviceStrategy(GPU)}
    return _Trainer(**options | place)


@contextmanager
def training_on_it():
    with (
        _Factories(),
        patch("minrank.training.fitting._Trainer", _trainer),
        patch("minrank.launch.local.slots", lambda *_: [(GPU,)]),
        patch.object(torch.pretend, "manual_seed", lambda seed: None, create=True),
        patch.object(
            torch.pretend, "get_amp_supported_dtype", lambda: [torch.bfloat16], create=True
        ),
    ):
        yield
