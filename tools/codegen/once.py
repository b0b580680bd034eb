"""Generated code with frozen weights has a copy of this, which keeps what it prepares from them."""

import typing
import weakref

import torch

_PREPARED: weakref.WeakKeyDictionary[typing.Any, dict[typing.Any, typing.Any]] = weakref.WeakKeyDictionary()


def _once(key: str, prepare: typing.Callable[[], tuple[torch.Tensor, ...]], *weights: torch.Tensor) -> typing.Any:
    """What `prepare` gave, until a weight is replaced or written to. It is freed with the first weight.

    Layers may share that one, or its storage, and a CUDA graph needs the results of all of them to stay."""
    storages = [each.untyped_storage() for each in weights]
    place = key, *[each.data_ptr() for each in weights]
    stamp = [0 if each.is_inference() else each._version for each in weights], [*map(weakref.ref, storages)]
    kept = _PREPARED.setdefault(storages[0], {})
    if place in kept and kept[place][0] == stamp:
        return kept[place][1]
    for other, ((_, owners), _) in [*kept.items()]:
        if other == place or any(owner() is None for owner in owners):
            kept.pop(other, None)
    results = tuple(each.clone() if each.untyped_storage() in storages else each for each in prepare())
    if weights[0].is_cuda:
        if torch.cuda.is_current_stream_capturing():  # nothing has run yet
            return results
        torch.cuda.current_stream().synchronize()  # the next call may be on another stream
    kept[place] = stamp, results
    return results
