"""Draws short programs over all dtypes, with casts, views, aliases and updates in place.

Each line is drawn from a table of templates and tried in eager, which decides what is a valid program.
"""

import copy
import random
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FLOATS = ("float32", "float32", "float32", "bfloat16", "bfloat16", "float16")
_DTYPES = (*_FLOATS, *_FLOATS, "float64", "int64", "int32", "int32", "int16", "int8", "uint8", "bool", "complex64")
_NUMBERS = ("0", "1", "2", "3", "-1", "7", "0.5", "0.1", "-0.3", "1.5", "1e-3", "100", "257", "-10000.0", "1103515245")
_SIZES = (1, 2, 3, 4, 5, 6, 8, 8, 12, 16, 17, 33, 70)
_MOST_ELEMENTS = 1 << 15
_TRIES = 400

# The lines that programs are drawn from, by kind, with semicolons between them. a and b are tensors, i is one of
# integers, d and e are axes of a, n is the length of d, k is a small count, s and t are numbers, T and U are dtypes.
TEMPLATES = {
    "arithmetic": """
        a + b; a - b; a * b; a * b + a; a / (b.abs() + 1); a * s + t; s - a; a / 3; a / 0.5; -a; a.abs(); a * a * a
        a ** 2; a.abs() ** 1.5; torch.add(a, b, alpha=3); torch.maximum(a, b); a.clamp(-0.3, 0.1); a.relu()
        a.clamp(min=b); a.tanh(); a.sigmoid(); F.silu(a); F.gelu(a); a.clamp(max=4).exp(); (a.abs() + 1).log(); a.sin()
        a.abs().sqrt(); (a.abs() + 0.25).rsqrt(); torch.lerp(a, b, 0.25); F.softplus(a); F.leaky_relu(a); a * s * t
    """,
    "steps": """
        a > b; a <= s; a == s; a != b; a * s >= b; torch.where(a > s, a, b); torch.where(a == t, s, b); a.floor()
        (a * 10).floor(); (a / 3).ceil(); a.round(); a.sign(); a // 3; a % 5; a & b; a | (b > 0); ~a; a ^ b; a >> 2
        a << 3; a.masked_fill(b > 0, s); torch.where(b > 0, a, torch.finfo(a.dtype).min) == torch.finfo(a.dtype).min
        a.isnan(); (a.abs() + 1).log2().floor(); (a.abs() + 1).log10().floor(); a.abs().sqrt().floor()
        torch.logical_and(a, b); a == a.amax(d, keepdim=True); torch.div(a, b.abs() + 1, rounding_mode="floor")
        a.nan_to_num(); a.triu(k - 2)
    """,
    "casts": """
        a.to(T); a.to(T).to(U); a.to(T).to(a.dtype); a.float(); a.type_as(b); a - a.bfloat16().to(a.dtype)
        (a * s).half().float(); a.view(T); a.contiguous().view(T); a.clamp(-9, 9).to(torch.float8_e4m3fn).to(T)
        a.bool(); a.clamp(-9, 9).to(torch.float8_e5m2); (a * 10).long(); a.int() * 1103515245 + 12345
        a.long() * 6364136223846793005; torch.view_as_real(a); torch.view_as_complex(torch.stack([a, a * 2], -1))
        a.conj(); a.real; a.imag
    """,
    "bits": """
        a & s; a | b; a ^ s; a >> k; a << b; a >> i; s << i; (a >> 4) & 15; a.byte() - 8; a.char() * a.char()
        i // (b.long() | 1)
        a % (i | 1); a.fmod(i | 1); a // -3; torch.div(a, i | 1, rounding_mode="trunc"); a.trunc(); (a * 2.5).round()
        a.round(decimals=k - 2); a[..., ::2] | (a[..., 1::2] << 4); torch.stack([i & 15, i >> 4], -1).flatten(-2)
        a.clamp(-99, 99).round().char(); (a * 40).to(torch.float8_e4m3fn).view(torch.uint8)
        a.to(torch.float8_e5m2).to(T)
        (a.abs() + 1).to(torch.float8_e8m0fnu).float(); a.contiguous().view(torch.uint8); a.view(torch.uint16).int()
        a ** (i % 4); (a.abs() + 0.5) ** b.clamp(-3, 3); 3 ** a.clamp(0, 9); a**11; a.bitwise_and_(b).bitwise_not_()
    """,
    "complex": """
        torch.polar(a.abs(), b); torch.complex(a, b); a * b.conj(); a * 2j - b; a.to(torch.complex64); (a * 1j).exp()
        (a + b * 1j).abs(); torch.view_as_real(torch.view_as_complex(a.float().unflatten(-1, (-1, 2))) * (0.6 + 0.8j))
    """,
    "views": """
        a.transpose(d, e); a.flatten(); a.reshape(-1, n); a.view(-1); a.unsqueeze(d); a.squeeze(); a.select(d, -1)
        a[1:]; a[..., ::2]; a[..., :k]; a[:0]; a.narrow(d, n // 2, n - n // 2); a.chunk(2, d)[-1]; a.unbind(d)[0]
        a.detach(); a.unsqueeze(0).expand(k, *a.shape); a.expand_as(b); a.diagonal(0, d, e); a.unfold(d, 2, k)
        a.movedim(d, 0); a.mT; a.contiguous(); a.clone(); a.clone(memory_format=torch.contiguous_format); a.to(a.dtype)
        a.split(k, d)[0]; a.contiguous(memory_format=torch.channels_last); F.dropout(a, 0.5, training=False)
        a.view_as(b); a + 0; a * 1
    """,
    "moves": """
        a.flip(d); a.roll(k, d); torch.cat([a, b], d); torch.cat([a, a.new_empty(0), a * 2], d)
        a.repeat_interleave(2, d); torch.stack([a, b, a], d); F.pad(a, (k, 1), value=s); F.pad(a, (1, k))
        a.repeat(*[1] * (a.dim() - 1), 2); a.index_select(d, i.flatten()[:9].long() % n); a[i.long() % len(a) - len(a)]
        a.gather(d, (b * 3).long() % n); F.embedding(i.long().clamp(1, len(a)) - 1, a); a[[0, -1]]
        a.scatter(d, a.argmax(d, keepdim=True), s); a[b > 0].sum()
        F.pad(a[..., i.flatten()[1:9].long() % a.shape[-1]], (1, 2)); F.one_hot(i.long() % 5, 5); a + b.sum().item()
    """,
    "reductions": """
        a.sum(d); a.sum(); a.sum(d, dtype=T); a.mean(d, keepdim=True); a.amax(d); a.min(); a.max(d).indices
        a.min(d).values; a.argmax(d); a.argmin(); a.any(d); a.all(); a.cumsum(d); a.cumsum(d, dtype=T)
        a.clamp(-2, 2).prod(d); a.softmax(d); a.log_softmax(d); a.softmax(d, dtype=T); a.logsumexp(d); a.var(d)
        a.std(d); a.norm(dim=d); a @ b.mT; a.mT @ a; F.layer_norm(a, a.shape[-1:]); F.rms_norm(a, a.shape[-1:])
        a.sort(d).values; a.topk(k, d).values; a.argsort(dim=d, stable=True); F.max_pool1d(a, 2)
        F.avg_pool1d(a, 3, 2, 1); (a[..., None] * b[..., None, :]).sum(0); a.masked_fill(b > 1, -torch.inf).softmax(d)
        F.cross_entropy(a, i.flatten()[: len(a)].long() % a.shape[1])
    """,
    "constants": """
        torch.zeros_like(a); torch.ones_like(a, dtype=T); torch.full_like(a, s); a.new_full((n,), s, dtype=T)
        torch.arange(n, device=a.device).to(T); torch.arange(n, dtype=T, device=a.device) * s; a.new_tensor([s, t, 1])
        torch.arange(n, device=a.device).clamp(min=1) * 2**30 * k; a.new_ones(n, k).cumsum(0); a.new_tensor(s)
        a.new_zeros(0); torch.tensor(list(range(40)), device=a.device); torch.linspace(-1, 1, n, device=a.device)
    """,
    "updates": """
        a.add_(b); a.mul_(s); a.sub_(b, alpha=2); a.copy_(b); a.zero_(); a.fill_(s); a.relu_(); a.clamp_(-1, 1)
        a.neg_(); a.masked_fill_(b > 0, s); a[..., 0].add_(1); a[1:].mul_(2); a.transpose(d, e)[0].copy_(b[0])
        a.view(-1)[::2].fill_(s); a.diagonal(0, d, e).add_(s); a.copy_(a.flip(d)); a.__setitem__(0, a[-1] * 2)
        a.__setitem__(b > 0, s); a.__setitem__(i.flatten()[:1].long() % len(a), a[-1:] + 1)
        a.index_fill_(d, i.flatten()[:2].long() % n, s); torch.add(a, b, out=torch.empty_like(a))
        a.chunk(2, d)[0].sigmoid_(); a.view(T).add_(1)
    """,
}


@dataclass(frozen=True)
class Drawn:
    source: str  # defines `forward`
    inputs: list[Tensor]

    @property
    def function(self) -> Callable[..., Any]:
        names: dict[str, Any] = {"torch": torch, "F": F}
        exec(self.source, names)
        return names["forward"]

    def __str__(self) -> str:
        layouts = (f"# x{at}: {x.dtype}{list(x.shape)} by {list(x.stride())}" for at, x in enumerate(self.inputs))
        return "\n".join([*layouts, self.source])


def draw(seed: int, device: str = "cpu") -> Drawn:
    """A seed gives the same program on every device."""
    chance, values = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [chance.choice(_SIZES[: 13 - 2 * axis]) for axis in reversed(range(chance.choice((1, 2, 2, 2, 3, 3, 4))))]
    recipes = [_input(chance, values, shape) for _ in range(chance.randint(2, 4))]
    inputs = [view(base.clone()) for base, view in recipes]
    tensors = {f"x{place}": x for place, x in enumerate(inputs)}
    parameters, lines, length = ", ".join(tensors), list[str](), chance.randint(3, 9)
    for _ in range(_TRIES):
        line, trial = _line(chance, tensors), copy.deepcopy(tensors)
        try:
            with _Defined():
                value = eval(line, {"torch": torch, "F": F, **trial})
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, OverflowError, ZeroDivisionError):
            continue
        tensors = trial if value is None else trial | {f"t{len(lines)}": value}
        lines.append(line if value is None else f"t{len(lines)} = {line}")
        if len(lines) == length:
            break
    returned = [*chance.choices([*tensors], k=chance.randint(0, 2)), *[*tensors][-chance.randint(1, 3) :]]
    body = "\n".join([*lines, f"return {', '.join(returned)}"])
    source = f"def forward({parameters}):\n{textwrap.indent(body, '    ')}\n"
    return Drawn(source, [view(base.to(device)) for base, view in recipes])


def _input(chance: random.Random, values: torch.Generator, shape: list[int]) -> tuple[Tensor, Callable[..., Tensor]]:
    """A tensor, and the view of it that is the input."""
    shape = chance.choice([shape] * 6 + [shape[1:], shape[-1:], [*shape[:-1], 1], []])
    dtype, layout = getattr(torch, chance.choice(_DTYPES)), chance.random() if shape else 1
    whole = shape[::-1] if layout < 0.2 else [*shape[:-1], 2 * shape[-1]] if layout < 0.3 else shape
    normal = torch.randn(whole, generator=values, dtype=dtype if dtype.is_complex else torch.float32)
    if dtype.is_floating_point:  # whole numbers and sentinels meet ties and boundaries, which normal values never do
        base = chance.choice([normal, normal, normal * 30, (normal * 6).round(), (normal * 4).round() / 10])
        base = base.masked_fill(normal > 1, chance.choice([-10000.0, 1000.0, 0.1])) if chance.random() < 0.2 else base
    elif dtype.is_complex:
        base = normal
    else:
        base = normal > 0 if dtype == torch.bool else (normal * 9 ** chance.choice([1, 1, 3, 9])).long()

    def view(x: Tensor) -> Tensor:
        return x.permute(*range(x.dim())[::-1]) if layout < 0.2 else x[..., ::2] if layout < 0.3 else x

    return base.to(dtype), view


def _line(chance: random.Random, tensors: dict[str, Tensor]) -> str:
    template = chance.choice(re.split(r"; |\n +", chance.choice([*TEMPLATES.values()]).strip()))
    first = chance.choice([*tensors, *[*tensors][-2:] * 2])
    shape = tensors[first].shape or (1,)
    axis = chance.randrange(len(shape))
    integers = [name for name, x in tensors.items() if not (x.is_floating_point() or x.is_complex())]
    words = {"a": first, "b": chance.choice([*tensors]), "i": chance.choice(integers or [*tensors]), "d": axis}
    words |= {"e": chance.randrange(len(shape)), "n": shape[axis], "k": chance.randint(1, 3)}
    words |= {name: chance.choice(_NUMBERS) for name in "st"}
    words |= {name: f"torch.{chance.choice(_DTYPES)}" for name in "TU"}
    return re.sub(r"(?<![\w.])[abideknstTU]\b", lambda word: str(words[word[0]]), template)


class _Defined(TorchDispatchMode):
    """Refuses what PyTorch leaves undefined, and overflow to infinity, which a float32 kernel may avoid."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        name = func.overloadpacket.__name__
        if func._schema.is_mutable and "out" not in (kwargs or {}):
            shared = any(x.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr() for x in tensors[1:])
            if shared or torch._debug_has_internal_overlap(args[0]) == 1 or _repeats(args[0]):
                raise ValueError("an update of overlapping memory")
        result = func(*args, **(kwargs or {}))
        for value in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and "empty" not in name):
            if value.numel() > _MOST_ELEMENTS:
                raise ValueError("too large")
            if value.is_floating_point() or value.is_complex():
                size = value.to(torch.complex128).abs()
                meant = name.startswith(("masked_fill", "scalar_tensor", "where"))
                if not meant and not ((size == 0) | ((size > 1e-25) & (size < 1e15))).all():
                    raise ValueError("out of range")
            elif value.dtype != torch.bool and name in ("_to_copy", "copy_", "sum", "cumsum"):
                _require_fit(tensors[-1], value.dtype)
            elif value.dtype == torch.bool and name == "view" and tensors[0].dtype != torch.bool:
                raise ValueError("bits that are no bool")
        return result


def _repeats(tensor: Tensor) -> bool:
    places = torch.arange(tensor.untyped_storage().nbytes()).as_strided(tensor.shape, tensor.stride())
    return places.unique().numel() < tensor.numel()


def _require_fit(source: Tensor, dtype: torch.dtype) -> None:
    if source.is_floating_point() or source.is_complex():
        wide, limits = source.to(torch.complex128).real, torch.iinfo(dtype)
        if not ((wide >= limits.min * 0.9) & (wide <= limits.max * 0.9)).all():
            raise ValueError("a float that the integer cannot hold")
