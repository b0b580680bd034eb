"""Says where and how a result is wrong."""

import torch
from torch import Tensor

from hotloop.tools.judge.accuracy.cases import Case
from hotloop.tools.judge.accuracy.rule import Errors, Expected, as_rows, failing, inexact, mismatched, rows_per_slice

_SAMPLE = 1 << 26  # elements looked at, around the first slice that fails


def explain(case: Case, actual: Tensor, expected: Expected, found: Errors, allowed: Errors) -> str:
    where = f"{expected.name} {list(actual.shape)} is wrong on {case.what} (case '{case.name}')"
    if found.mismatches:
        how = _mismatch(actual, expected, found.mismatches)
    else:
        how = _inaccuracy(actual, expected, found, allowed)
    return f"{where}: {how} {case.hint}".strip()


def _mismatch(actual: Tensor, expected: Expected, count: int) -> str:
    start = 0
    for got, true in zip(actual.reshape(-1).split(_SAMPLE), expected.values.reshape(-1).split(_SAMPLE), strict=True):
        wrong = mismatched(got, true, expected.exact)
        if wrong.any():
            first = int(wrong.byte().argmax())
            break
        start += len(got)
    example = f"the first is at {_index(start + first, actual)}: got {got[first].item()}, expected {true[first].item()}"
    if expected.exact or not inexact(actual.dtype):
        kind = "8-bit floats" if expected.exact else "integers"
        return f"{count} of {actual.numel()} {kind} differ by more than a near tie explains; {example}."
    cause = "Memory that was never written reads as NaN here: check the grid and the masks, then overflow and 0/0."
    return f"NaN or infinity does not match in {count} of {actual.numel()} elements; {example}. {cause}"


def _inaccuracy(actual: Tensor, expected: Expected, found: Errors, allowed: Errors) -> str:
    bad = failing(found, allowed)
    worst = int(torch.maximum(found.rms / allowed.rms, found.worst / allowed.worst).argmax())
    rows, true_rows = as_rows(actual), as_rows(expected.values)
    group = rows_per_slice(rows)
    start = min(worst * group, len(rows) - group)
    got, true = rows[start : start + group].reshape(-1), true_rows[start : start + group].reshape(-1)
    gap = (got.to(true.dtype) - true).abs_().nan_to_num_(0, 0, 0)
    at = int(gap.argmax())
    off = int((gap > float(allowed.worst[worst])).sum())
    size = float(expected.size.rms[worst]) or 1.0
    relative = float(found.rms[worst]) / size
    flat = (start * rows.shape[1] + at) // (2 if actual.is_complex() else 1)
    text = (
        f"{int(bad.sum())} of {len(bad)} slices of the first axis fail. In the worst, the relative RMS error is "
        f"{relative:.2g} where {float(allowed.rms[worst]) / size:.2g} is allowed, and {off} of {len(gap)} elements "
        f"are out of tolerance; at {_index(flat, actual)}: got {got[at].item():.9g}, expected {true[at].item():.9g}."
    )
    return f"{text} {_diagnosis(got, true, off, relative, bad)}".strip()


def _diagnosis(got: Tensor, true: Tensor, off: int, relative: float, bad: Tensor) -> str:
    got, true = got[:_SAMPLE].double(), true[:_SAMPLE].double()
    if not got.any():
        return "That slice is all zeros."
    notes = []
    ratio = float((got * true).sum() / true.square().sum())
    if (got - ratio * true).norm() < 0.05 * (got - true).norm():
        notes.append(f"The values are {ratio:.6g} times what they should be: a wrong scale, or operands cut short.")
    if 0 < off <= len(got) / 20 and relative > 1e-3:
        notes.append("Few elements are off: check the edges of tiles and the masks.")
    elif relative < 2e-2 and bad.float().mean() > 0.5:
        notes.append(
            "An even error of this size comes from an approximate formula or from lower precision: TF32 and float16 "
            "give about 3e-4, bfloat16 2e-3. tl.dot uses TF32 unless it is given input_precision='ieee' or 'tf32x3'."
        )
    return " ".join(notes)


def _index(flat: int, tensor: Tensor) -> list[int]:
    index = []
    for size in reversed(tensor.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return index[::-1]
