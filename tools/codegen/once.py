"""Generated code with frozen weights has a copy of this, which keeps what it prepares from them."""

import typing
import weakref

import torch

_PREPARED: weakref.WeakKeyDictionary[typing.Any, dict[str, typing.Any]] = weakref.WeakKeyDictionary()


def _once(key: str, prepare: typing.Callable[[], tuple[torch.Tensor, ...]], *weights: torch.Tensor) -> typing.Any:
    """What `prepare` gave, until a weight is replaced or written to. It is freed with the first weight."""
    storages = [each.untyped_storage() for each in weights]
    versions = [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in weights]
    stamp, kept = (versions, [*map(weakref.ref, storages)]), _PREPARED.setdefault(storages[0], {})
    if key in kept and kept[key][0] == stamp:
        return kept[key][1]
    kept.pop(key, None)
    results = tuple(each.clone() if each.untyped_storage() in storages else each for each in prepare())
    if weights[0].is_cuda:
        if torch.cuda.is_current_stream_capturing():  # nothing has run yet
            return results
        torch.cuda.current_stream().synchronize()  # the next call may be on another stream
    kept[key] = stamp, results
    return results
