"""A pretend accelerator. Its tensors are the CPU's with a mark, so that code which reads their values still runs."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

DEVICE = torch.device("mps", 0)  # Its autocast and fused optimisers need no driver.
_PROPERTIES = {"device": DEVICE, "is_cpu": False, "is_mps": True}
_MAY_MIX = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "is_same_size")


def is_elsewhere(x):
    with torch._C.DisableTorchFunction():
        return isinstance(x, torch.Tensor) and not x.is_meta and hasattr(x.untyped_storage(), "elsewhere")


def _marked(tree):
    for x in pytree.tree_leaves(tree):
        if isinstance(x, torch.Tensor):
            x.untyped_storage().elsewhere = True
    return tree


def _names_it(value):
    return isinstance(value, str | torch.device) and str(value).startswith("mps")


class Elsewhere(TorchFunctionMode):
    """As on a GPU, no operation mixes devices, but for the CPU's scalars and indices, and NumPy is out of reach."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        there = any(map(is_elsewhere, tensors))
        if name == "__get__" and there and function.__self__.__name__ in _PROPERTIES:
            return _PROPERTIES[function.__self__.__name__]
        if name in ("to", "cpu"):
            return self._move(function, args, kwargs)
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            there = _names_it(kwargs["device"])
            result = function(*args, **kwargs | ({"device": "cpu"} if there else {}))
            return _marked(result.clone() if name == "as_tensor" else result) if there else result
        if there and name in ("numpy", "__array__"):
            raise TypeError("a tensor on the device cannot become an array")
        if there and name not in _MAY_MIX:
            indexed = name in ("__getitem__", "__setitem__") and is_elsewhere(args[0])
            strays = [x for x in (tensors if not indexed else args[2:]) if isinstance(x, torch.Tensor)]
            if any(x.ndim and not is_elsewhere(x) for x in strays):
                raise RuntimeError(f"{name} mixes the CPU with the device")
        result = function(*args, **kwargs)
        return _marked(result) if there and name != "copy_" else result

    def _move(self, function, args, kwargs):
        given = [*args[1:], *kwargs.values()]
        places = [x.device if isinstance(x, torch.Tensor) and not is_elsewhere(x) else x for x in given]
        goes = any(_names_it(x) or is_elsewhere(x) for x in places)
        comes = function.__name__ == "cpu" or any(isinstance(x, str | torch.device) and str(x) == "cpu" for x in places)
        args, kwargs = pytree.tree_map(lambda x: "cpu" if _names_it(x) else x, (args, kwargs))
        result, was = function(*args, **kwargs), is_elsewhere(args[0])
        if (goes and not was) or (comes and was):
            result = result.clone()
        return _marked(result) if goes or (was and not comes) else result
