"""The workloads as an engineer would write them with the fastest library call, and no kernel of their own.

What can be prepared beforehand is, untimed: block masks, packed weights, a padded bias. So a rival holds only for the
task's own inputs and weights.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from hotloop.tasks import Task, gradients, is_ours
from hotloop.tools.judge import Rival

Forward = Callable[..., Any]
Writer = Callable[[Any, ModuleType, list[Tensor]], Forward]  # from the model, the task's globals and its inputs
Written = dict[str, tuple[Writer, tuple[str, ...]]]  # a task's rivals by name, and how each is run

EAGER, COMPILE = ("eager",), ("compile",)
_WARM_UP_ROWS = 16

_CONSTRUCTOR = """
ORIGINAL = {task!r}


def Rival():
    from {module} import build

    return build(ORIGINAL, {rival!r}, {seed})
"""


def _warmed(forward: Forward, inputs: list[Tensor]) -> Forward:
    """So that cuDNN or Triton builds its kernel now, and not while the judge holds the device."""
    if outputs := gradients.differentiable(forward(*inputs)):
        cotangents, wanted = list(map(torch.ones_like, outputs)), [x for x in inputs if x.requires_grad]
        with torch.autograd.set_multithreading_enabled(False):  # cuDNN keeps its plans for each thread
            torch.autograd.grad(outputs, wanted, cotangents, allow_unused=True)
    return forward


def _cudnn_attention(model: Any, task: ModuleType, inputs: list[Tensor]) -> Forward:
    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return _warmed(forward, inputs)


def _flex(small_tiles: bool, visible: Callable[..., Tensor], q: Tensor, batch: int | None, **promises: bool) -> Forward:
    """With its block mask, and with its own tiles or those that suit plain Triton best on an H100."""
    block, length = 64 if small_tiles and not q.requires_grad else 128, q.shape[2]  # backward's tiles must divide it
    mask = create_block_mask(visible, batch, None, length, length, q.device, BLOCK_SIZE=block)
    tiles = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3} if small_tiles else {}
    options: Any = promises | {f"{'fwd_' * q.requires_grad}{name}": value for name, value in tiles.items()}
    return partial(flex_attention, block_mask=mask, kernel_options=options)


def _flex_documents(small_tiles: bool, model: Any, task: ModuleType, inputs: list[Tensor]) -> Forward:
    document = inputs[3].int()

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (document[batch, query] == document[batch, key]) & (query >= key)

    attend = _flex(small_tiles, visible, inputs[0], task.BATCH)
    return lambda q, k, v, _: attend(q, k, v)


def _flex_sinks(small_tiles: bool, model: Any, task: ModuleType, inputs: list[Tensor]) -> Forward:
    attend = _flex(small_tiles, lambda b, h, query, key: query >= key, inputs[0], None, ROWS_GUARANTEED_SAFE=True)

    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mixed, more = attend(q, k, v, return_aux=AuxRequest(lse=True))
        return (mixed * torch.sigmoid(more.lse - model.sinks[:, None])[..., None]).to(q.dtype)

    return forward


def _flex_capped_window(small_tiles: bool, model: Any, task: ModuleType, inputs: list[Tensor]) -> Forward:
    window = task.WINDOW

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key < window)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return 50 * torch.tanh(score * (1 / 50))

    attend = _flex(small_tiles, visible, inputs[0], None)
    return lambda q, k, v: attend(q, k, v, capped)


def _sdpa_pair_bias(backend: SDPBackend, model: Any, task: ModuleType, inputs: list[Tensor]) -> Forward:
    def forward(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, bias: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, bias) * gate.sigmoid()

    return _warmed(forward, inputs)


def _sdpa_windows(backend: SDPBackend, model: Any, task: ModuleType, inputs: list[Tensor]) -> Forward:
    bias = model.bias.detach()[None]
    if backend == SDPBackend.EFFICIENT_ATTENTION:  # which would otherwise pad the rows in every call
        bias = F.pad(bias, (0, -task.SEQ % 16))[..., : task.SEQ]

    def forward(qkv: Tensor) -> Tensor:
        q, k, v = qkv.unflatten(-1, (3, task.HEADS, task.DIM)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(backend):
            mask = model.bias[None] if qkv.requires_grad else bias
            return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)

    return _warmed(forward, inputs)


def _scaled_mm(model: Any, task: ModuleType, inputs: list[Tensor]) -> Forward:
    def forward(x: Tensor, x_scales: Tensor) -> Tensor:
        if padding := -len(x) % 4:  # cuBLAS takes block scales only for a multiple of four rows
            x = F.pad(x.view(torch.uint8), (0, 0, 0, padding)).view(x.dtype)
            x_scales = F.pad(x_scales, (0, 0, 0, padding))
        by_column = x_scales.T.contiguous().T
        return torch._scaled_mm(x, model.weight.T, by_column, model.scales.T, out_dtype=task.DTYPE)[: task.TOKENS]

    return forward


def _tinygemm(model: Any, task: ModuleType, inputs: list[Tensor]) -> Forward:
    packed = torch._convert_weight_to_int4pack(model.packed << 4 | model.packed >> 4, 8)  # it reads the high half first
    scales_and_zeros = torch.stack([model.scales.T, torch.zeros_like(model.scales.T)], -1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, task.GROUP, scales_and_zeros)


def _grouped_mm(model: Any, task: ModuleType, inputs: list[Tensor]) -> Forward:
    def forward(x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        chosen, order = experts.flatten().short().sort()  # a radix sort's time goes by the width of its keys
        numbers = torch.arange(len(model.down), dtype=chosen.dtype, device=x.device)
        ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // experts.shape[1]], model.gate_up.mT, ends).chunk(2, -1)
        outputs = torch._grouped_mm(F.silu(gate) * up, model.down.mT, ends)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        return (outputs[places.view_as(experts)] * weights[..., None]).sum(1)

    return forward


def _liger(write: Callable[[Any, Any], Forward], model: Any, task: ModuleType, inputs: list[Tensor]) -> Forward:
    from liger_kernel.transformers import functional

    return _warmed(write(model, functional), [x[:_WARM_UP_ROWS] for x in inputs])


def _liger_add_rmsnorm(model: Any, liger: Any) -> Forward:
    return lambda x, residual: liger.liger_fused_add_rms_norm(x, residual, model.weight, 1e-6)


def _liger_layernorm(model: Any, liger: Any) -> Forward:
    return lambda x: liger.liger_layer_norm(x, model.norm.weight, model.norm.bias, model.norm.eps)


def _liger_loss(model: Any, liger: Any) -> Forward:
    """Liger's fused head saves memory, but its small chunks slow the product."""
    return lambda x, labels: liger.liger_cross_entropy(model.head(x), labels, loss_dtype=torch.float32)


def _liger_swiglu(model: Any, liger: Any) -> Forward:
    return lambda x: model.down(liger.liger_swiglu(model.gate(x), model.up(x)))


def _by_tiles(write: Callable[..., Forward]) -> Written:
    return {"flex": (partial(write, False), COMPILE), "flex-64": (partial(write, True), COMPILE)}


def _by_backend(write: Callable[..., Forward], variants: tuple[str, ...]) -> Written:
    backends = {"sdpa-cudnn": SDPBackend.CUDNN_ATTENTION, "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION}
    return {name: (partial(write, backend), variants) for name, backend in backends.items()}


RIVALS: dict[str, Written] = {
    "attention/causal_gqa": {"cudnn": (_cudnn_attention, EAGER)},
    "attention/packed_documents": _by_tiles(_flex_documents),
    "attention/pair_bias": _by_backend(_sdpa_pair_bias, EAGER + COMPILE),
    "attention/sinks": _by_tiles(_flex_sinks),
    "attention/softcap_window": _by_tiles(_flex_capped_window),
    "attention/swin_window": _by_backend(_sdpa_windows, EAGER),
    "serve/fp8_block_linear": {"scaled_mm": (_scaled_mm, EAGER)},
    "serve/int4_linear": {"tinygemm": (_tinygemm, EAGER)},
    "serve/moe_experts": {"grouped_mm": (_grouped_mm, EAGER + COMPILE)},
    "train/add_rmsnorm": {"liger": (partial(_liger, _liger_add_rmsnorm), EAGER)},
    "train/layernorm": {"liger": (partial(_liger, _liger_layernorm), EAGER)},
    "train/linear_cross_entropy": {"liger": (partial(_liger, _liger_loss), EAGER)},
    "train/swiglu_mlp": {"liger": (partial(_liger, _liger_swiglu), EAGER)},
}


def _written_for(task: Task) -> Written:
    return RIVALS.get(task.name.partition("/")[2], {}) if is_ours(task.name) else {}


def rivals_of(task: Task, seed: int) -> list[Rival]:
    """A task from a file has none."""
    rivals = []
    for name, (_, variants) in _written_for(task).items():
        added = _CONSTRUCTOR.format(module=__name__, task=task.model_dump_json(), rival=name, seed=seed)
        module = task.model_copy(update={"source": task.source + added, "constructor": "Rival"})
        rivals.append(Rival(name, module, variants))
    return rivals


def build(task_json: str, rival: str, seed: int) -> nn.Module:
    """The task's model, with the rival for its forward."""
    task, device = Task.model_validate_json(task_json), torch.get_default_device().type
    model, (write, _) = task.build(device, seed), _written_for(task)[rival]
    with gradients.forward_mode(bool(task.gradients), task.autocast, device):
        model.forward = write(model, task.namespace(), gradients.tracked(task.draw(device, seed), task.gradients))
    return model
