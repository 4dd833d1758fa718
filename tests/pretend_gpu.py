"""GPUs that exist only as labels on memory. The arithmetic is the CPU's, and CUDA's rules of placement are enforced."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

HOST = torch.device("cpu")
_WHERE = WeakIdKeyDictionary()
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}
_INDEXES = {"__getitem__", "__setitem__", "index_put"}
_ANY_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to", "backward", "register_hook"}
_LIKE_THE_FIRST = {"view_as", "expand_as", "reshape_as", "__deepcopy__"}


def place_of(tensor):
    return tensor.device if tensor.is_meta else _WHERE.get(tensor.untyped_storage(), HOST)


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _placed(made, device):
    for tensor in _tensors(made) if device.type == "cuda" else ():
        _WHERE[tensor.untyped_storage()] = device
    return made


class PretendGpus(TorchFunctionMode):
    """`counts` has the "copies" to a GPU, and the "reads" that would make the host wait for one."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, given=(), named=None):
        name, named = getattr(function, "__name__", ""), dict(named or {})
        if name == "__get__":
            return self._attribute(function, given[0])
        if name in ("to", "cpu", "type_as"):
            return self._move(*given, *[HOST] * (name == "cpu"), **named)
        if name in _ANY_DEVICES or name.startswith(("_foreach", "_group")):
            return function(*given, **named)
        if name == "grad":
            gradients = zip(function(*given, **named), _tensors(given[1]), strict=True)
            return tuple(one if one is None else _placed(one.clone(), place_of(leaf)) for one, leaf in gradients)
        if named.get("device") is not None and (device := _named(named["device"])).type == "cuda":
            if name in ("tensor", "as_tensor") and isinstance(given[0], torch.Tensor):
                return self._move(given[0], device, dtype=named.get("dtype"))
            self.counts["copies"] += name in ("tensor", "as_tensor")
            made = function(*given, **named | {"device": HOST})
            return _placed(made.clone() if name == "as_tensor" else made, device)
        device = self._agreed(name, given, named)
        return _placed(function(*given, **named), device)

    def _agreed(self, name, given, named):
        tensors = _tensors((given, named))
        if name in _INDEXES:  # indices may lie on the host
            first = place_of(given[0])
            places = {first} | {place_of(own) for own in _tensors(given[1]) if place_of(own) != HOST}
            places |= {place_of(own) for own in _tensors(given[2:]) if own.dim() and name == "index_put"}
        else:  # so may a lone number
            places = {place_of(own) for own in tensors[: 1 if name in _LIKE_THE_FIRST else None] if own.dim()}
            places |= {place_of(own) for own in tensors if not own.dim()} - {HOST}
        if len(places) > 1:
            raise RuntimeError(f"{name} got tensors on {sorted(map(str, places))}")
        device = next(iter(places), HOST)
        if device.type == "cuda" and name in ("numpy", "__array__"):
            raise TypeError("numpy can't read a GPU's tensor")
        self.counts["reads"] += device.type == "cuda" and name in _READS
        return device

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name not in ("device", "is_cuda", "is_cpu", "grad") or (device := place_of(tensor)).type != "cuda":
            return value
        return {"device": device, "is_cuda": True, "is_cpu": False}.get(name, _placed(value, device))

    def _move(self, tensor, *targets, device=None, dtype=None, copy=False, **_):
        source = target = place_of(tensor)
        for one in (*targets, device):
            if isinstance(one, torch.Tensor):
                target, dtype = place_of(one), one.dtype
            elif isinstance(one, torch.dtype):
                dtype = one
            elif one is not None and not isinstance(one, bool):
                target = _named(one)
        if target.type == "meta":
            return tensor.to(target, dtype)
        self.counts["reads" if target == HOST else "copies"] += target != source
        return _placed(tensor.to(dtype or tensor.dtype, copy=copy or target != source), target)
