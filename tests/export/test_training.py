"""A kernel with a backward gives the original's gradients, however a training loop calls it."""

import copy
import io
import pickle
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from programs import built_for
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hotloop.tasks import TaskError, load_task
from hotloop.tasks.dims import buckets
from hotloop.tools.export import combine, kernel_source
from hotloop.tools.export.sections import BANNED_WORDS

pytestmark = pytest.mark.filterwarnings("error:This call is outside")


def task_of(folder, source, **options):
    (folder / "task.py").write_text(source)
    return load_task(folder / "task.py", device="cpu", **{"backward": True, **options})


@pytest.fixture
def pair_of(export):
    def pair_of(task, built=None):
        original = task.build("cpu")
        fast = export(task, built or built_for(task)).ModelNew()
        fast.load_state_dict(original.state_dict())
        fast.strict = True
        torch.compiler.reset()
        return fast, original

    return pair_of


@pytest.fixture
def pair(block, pair_of):
    return pair_of(*block)


def draw(seed=0, device="cpu"):
    x, residual, scale = torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(seed)).to(device)
    return [x.clone().requires_grad_(), residual.clone().requires_grad_(), scale[0].clone()]


def loss_of(outputs):
    return sum(
        (each * torch.arange(each.shape[-1]).to(each.device).cos()).square().sum()
        for each in outputs
        if each.requires_grad
    )


def step(module, inputs):
    outputs = module(*inputs)
    loss_of(outputs).backward()
    return outputs, [each.requires_grad for each in outputs]


def assert_trains_alike(pair, use=step, make=draw, **tolerances):
    def outcome(module):
        inputs = make()
        return use(module, inputs), [each.grad for each in (*inputs, *module.parameters())], [*module.buffers()]

    assert_close(*map(outcome, pair), **(tolerances or {"rtol": 1e-4, "atol": 1e-4}))


def through(wrap):
    return lambda module, inputs: step(wrap(module), inputs)


def accumulated(module, inputs):
    losses = [loss_of(module(*each)) for each in (inputs, draw(1))]
    for loss in (*losses, losses[0]):
        loss.backward(retain_graph=True)


def one_tensor_twice(module, inputs):
    return step(module, [inputs[0], inputs[0], inputs[2]])


def frozen(module, inputs):
    for tensor in (module.first.weight, module.norm.bias, inputs[0]):
        tensor.requires_grad_(False)
    return step(module, inputs)


def with_cotangent(make):
    return lambda module, inputs: module(*inputs)[0].backward(make(torch.arange(49.0).sin()))


def hooked(pack):
    def use(module, inputs):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
            return step(module, inputs)

    return use


def shifted_and_transposed(tensor):
    memory = tensor.new_empty(tensor.numel() + 1)[1:]
    return memory.view(tensor.shape[::-1]).permute(tuple(range(tensor.dim()))[::-1]).copy_(tensor.detach())


def compiled(call, backend="aot_eager"):
    return torch.compile(lambda *inputs: call(*inputs), backend=backend, fullgraph=True)


USES = {
    "plain": step,
    "accumulated and retained": accumulated,
    "one tensor twice": one_tensor_twice,
    "frozen": frozen,
    "expanded cotangent": with_cotangent(lambda wave: wave[:8].expand(6, 8)),
    "transposed cotangent": with_cotangent(lambda wave: wave[:48].view(8, 6).T),
    "misaligned cotangent": with_cotangent(lambda wave: wave[1:].view(6, 8)),
    "negative view as cotangent": with_cotangent(lambda wave: torch._neg_view(wave[:48].view(6, 8))),
    "cotangent without memory": lambda module, inputs: module(*inputs)[0].sgn().sum().backward(),
    "output written in place": lambda module, inputs: module(*inputs)[0].relu_().sum().backward(),
    "saved elsewhere": hooked(shifted_and_transposed),
    "reentrant checkpoint": through(lambda module: partial(checkpoint, module, use_reentrant=True)),
    "checkpoint": through(lambda module: partial(checkpoint, module, use_reentrant=False)),
    "compiled": through(compiled),
    "compiled, one tensor twice": lambda module, inputs: one_tensor_twice(compiled(module), inputs),
}


@pytest.mark.parametrize("use", USES)
def test_outputs_gradients_and_statistics_are_the_originals(pair, use):
    assert_trains_alike(pair)  # after which the backward only compares its tensors with these
    assert_trains_alike(pair, USES[use])


@pytest.mark.parametrize(("keeps", "runs"), [(False, 2), (True, 1)])
def test_a_selective_checkpoint_can_keep_the_kernel_or_run_it_again(pair, keeps, runs):
    fast, original = pair
    contexts = partial(
        create_selective_checkpoint_contexts, lambda _, op, *args, **kwargs: keeps and "hotloop" in str(op)
    )

    def use(module, inputs):
        return step(
            partial(checkpoint, fast, use_reentrant=False, context_fn=contexts) if module is fast else original, inputs
        )

    with torch.profiler.profile() as profile:
        use(fast, draw())
    ops = [event for event in profile.events() if event.name.endswith("_forward") and "hotloop" in event.name]
    assert sum(any(inner.name == "aten::empty" for inner in op.cpu_children) for op in ops) == runs
    step(original, draw())
    assert_trains_alike(pair, use)


@pytest.mark.gpu
def test_it_trains_on_a_gpu(block, export):
    task = block[0].model_copy(update={"device": "cuda"})
    fast = export(task, built_for(task)).ModelNew().cuda()
    fast.strict = True
    for use in ("plain", "checkpoint", "saved elsewhere", "compiled"):
        fast.zero_grad()
        pair = fast, copy.deepcopy(fast._live_module)
        assert_trains_alike(pair, USES[use], partial(draw, device="cuda"), rtol=1e-3, atol=1e-3)


def test_an_exported_graph_trains_through_one_op(pair):
    fast, original = pair
    program = torch.export.export(fast, tuple(draw()))
    (node,) = [each for each in program.graph.nodes if "hotloop" in str(each.target)]
    graph = program.module()
    (ours, theirs) = inputs = draw(), draw()
    assert_close(*map(step, (graph, original), inputs))
    assert_close((ours[0].grad, graph.norm.running_var), (theirs[0].grad, original.norm.running_var))
    examples = [each.meta["val"] for each in node.args[0]]
    tensors = [torch.rand(each.shape).to(each.dtype).requires_grad_(each.requires_grad) for each in examples]
    torch.library.opcheck(node.target, (tensors,), test_utils=("test_schema", "test_faketensor"))
    with pytest.raises(RuntimeError, match="not verified for one of the gradients"):
        graph(*draw()[:2], torch.ones(8, requires_grad=True))


def test_nothing_is_saved_when_no_gradient_is_needed(pair):
    fast, saved = pair[0], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_close(*[module(*draw()) for module in pair])
        assert not fast.requires_grad_(False)(*[each.detach() for each in draw()])[0].requires_grad
        assert not saved
        fast(*draw())
        assert saved


def test_a_saved_tensor_that_was_overwritten_raises(pair):
    fast = pair[0]
    loss = loss_of(fast(*draw()))
    with torch.no_grad():
        fast.first.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("form", [lambda module: module, lambda module: compiled(module, "eager")])
def test_a_second_derivative_raises(pair, form):
    inputs = draw()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(form(pair[0])(*inputs)[0].sum(), inputs[0], create_graph=True)


def test_what_was_not_verified_runs_the_original(pair):
    fast, x, rest = pair[0], draw()[0], draw()[1:]
    with pytest.raises(RuntimeError, match="inside a transform"):
        torch.func.grad(lambda x: fast(x, *rest)[0].sum())(x)
    with pytest.raises(RuntimeError, match="forward-mode"), torch.autograd.forward_ad.dual_level():
        fast(x, *rest)
    with pytest.raises(RuntimeError, match="autocast is on"), torch.autocast("cpu"):
        fast(x, *rest)
    for register in (fast.norm.register_full_backward_hook, fast.first.register_full_backward_pre_hook):
        with pytest.raises(RuntimeError, match="other hooks"), register(lambda *_: None):
            fast(x, *rest)
    with (
        pytest.raises(RuntimeError, match="for all modules"),
        nn.modules.module.register_module_full_backward_pre_hook(print),
    ):
        fast(x, *rest)
    fast.strict = False
    with pytest.warns(RuntimeWarning, match="scale needs a gradient, which it did not"):
        assert_trains_alike(pair, make=lambda: [each.requires_grad_() for each in draw()])


def test_atomic_sums_give_way_to_deterministic_algorithms(block, pair_of):
    task, built = block
    plain, atomic = (pair_of(task, replace(built, features={"atomic_sums": count}))[0] for count in (0, 1))
    atomic(*draw())
    torch.use_deterministic_algorithms(True)
    try:
        plain(*draw())
        with pytest.raises(RuntimeError, match="has atomic sums"):
            atomic(*draw())
    finally:
        torch.use_deterministic_algorithms(False)


def test_copies_train(pair, block):
    fast, original = pair
    stream = io.BytesIO()
    torch.save(fast, stream)
    stream.seek(0)
    live = type(fast).from_module(copy.deepcopy(original))
    for each in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), torch.load(stream, weights_only=False), live):
        each.strict = True
        assert_trains_alike((each, copy.deepcopy(original)))


def test_only_a_file_that_trains_has_the_code_for_it(block, pair_of):
    task, built = block
    text, forward_only = kernel_source(task, built), replace(built, backward=None)
    assert "It trains" in text and not BANNED_WORDS.search(text)
    assert "class Training" not in kernel_source(task, forward_only)
    with pytest.raises(RuntimeError, match=r"has no backward .*--backward"):
        pair_of(task, forward_only)[0](*draw())


def module_of(body, head="", inputs="torch.randn(rows, 8), torch.randn(rows, 8)"):
    return f"""
import torch
from torch import nn
rows = 6
{head}
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.shift = nn.Linear(8, 8), nn.Parameter(torch.randn(8))
        self.register_buffer("seen", torch.ones(8))

    def forward(self, x, y):
        {body}

def get_inputs():
    return [{inputs}]
"""


def two(rows=6):
    return [each.clone().requires_grad_() for each in torch.arange(16.0 * rows).cos().view(2, rows, 8)]


@pytest.mark.parametrize("form", [lambda module: module, compiled], ids=["eager", "compiled"])
def test_no_two_tensors_share_a_grad(tmp_path, pair_of, form):
    fast, _ = pair_of(task_of(tmp_path, module_of("return (x + y).tanh(), x + y + self.shift")))
    for place in (0, 1):
        inputs, cotangent = two(), torch.ones(6, 8)
        form(fast)(*inputs)[place].backward(cotangent)
        assert len({each.data_ptr() for each in (cotangent, inputs[0].grad, inputs[1].grad)}) == 3


@pytest.mark.parametrize(
    "body",
    [
        "z = self.linear(x) * y; return z[:, :3], z[:, 3:].T, self.shift[2:], y",
        "z = (x * y).tanh(); return z.detach(), z, z.detach()[1:], x.detach(), self.shift.detach()[1:]",
        "self.seen += x.detach().mean(0); return [(x * (self.seen + 1) + y).tanh()]",
        "return [x * y.detach() * self.shift]",
    ],
    ids=["views", "detached views", "reads what it writes", "no gradient for y"],
)
def test_two_calls_before_one_backward(tmp_path, pair_of, body):
    def use(module, inputs):
        outputs = [*module(*inputs), *module(*inputs)]
        loss_of(outputs).backward()
        return outputs, [each.requires_grad for each in outputs]

    assert_trains_alike(pair_of(task_of(tmp_path, module_of(body))), use, two)


@pytest.mark.parametrize("form", [lambda call: call, compiled], ids=["eager", "compiled"])
def test_an_output_that_is_left_out_or_frozen_passes_no_gradient_on(tmp_path, pair_of, form):
    """Zeros in the place of None would have an optimiser decay the weight."""
    pair = pair_of(task_of(tmp_path, module_of("return (x * y).tanh(), self.linear(x), self.shift.exp()")))

    def use(module, inputs):
        module.shift.requires_grad_(False)
        return step(form(lambda x, y: module(x, y)[::2]), inputs)

    assert_trains_alike(pair, use, two)
    assert pair[0].linear.weight.grad is None


@pytest.mark.parametrize("question", ["torch.is_grad_enabled()", "y.requires_grad"])
def test_a_forward_that_asks_about_gradients_gets_the_kernel_only_for_the_traced_answer(tmp_path, pair_of, question):
    pair = pair_of(task_of(tmp_path, module_of(f"return [x * y * (2 if {question} else 3)]")))
    assert_trains_alike(pair, make=two)
    with pytest.raises(RuntimeError, match="forward asks"), torch.set_grad_enabled("torch" not in question):
        pair[0](two()[0], torch.ones(6, 8))


def test_a_module_that_sets_itself_up_may_begin_inside_a_checkpoint(tmp_path, export):
    body = "self.table = torch.arange(8.0) if self.table is None else self.table; return [(x * y).sin() * self.table]"
    task = task_of(tmp_path, module_of(body).replace("self.register", "self.table = None; self.register"))
    fast = export(task, built_for(task)).ModelNew()
    assert task.assumes.settles and fast.table is None
    use = through(lambda module: partial(checkpoint, module, use_reentrant=False))
    assert_trains_alike((fast, task.build("cpu")), use, two)


REVERSE = """
STRENGTH = [0.5]
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * -STRENGTH[0]
"""


def test_what_a_functions_own_backward_reads_is_checked(tmp_path, pair_of):
    fast, original = pair_of(task_of(tmp_path, module_of("return [Reverse.apply(x) * y]", REVERSE)))
    assert_trains_alike((fast, original), make=two)
    type(fast).forward.__globals__["STRENGTH"][0] = 1.0
    with pytest.raises(RuntimeError, match="STRENGTH"):
        fast(*two())


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (module_of("z = x * y; z.requires_grad and z.register_hook(torch.neg); return z"), "calls register_hook"),
        (module_of("y += x; return x * 2", inputs="torch.ones(8, requires_grad=True), torch.ones(8)"), "into input 1"),
        (
            module_of("return self.linear(x)").replace(
                "self.register", "self.linear.register_full_backward_hook(lambda *_: None); self.register"
            ),
            "linear has a backward hook",
        ),
    ],
    ids=["tensor hook", "write", "layer hook"],
)
def test_a_backward_that_no_kernel_can_stand_in_for_is_refused(tmp_path, block, source, words):
    with pytest.raises(TaskError, match=words):
        kernel_source(task_of(tmp_path, source), block[1])


@pytest.mark.parametrize("backward", [False, True])
def test_a_kernel_runs_only_under_its_own_autocast(tmp_path, pair_of, backward):
    body = "z = self.linear(x)\n        with torch.autocast('cpu', enabled=False):\n            return z, y @ y.T"
    pair = pair_of(task_of(tmp_path, module_of(body), autocast="bf16", backward=backward))

    def use(wrap, module, inputs):
        with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(backward):
            outputs = wrap(module)(*inputs)
            if backward and module is pair[0]:  # autocast must not reach the kernel's backward either
                loss_of(outputs).backward()
        if backward and module is pair[1]:
            loss_of(outputs).backward()
        return outputs

    for wrap in (lambda module: module, compiled):
        assert_trains_alike(pair, partial(use, wrap), two, rtol=0.03, atol=0.03)
        with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(backward):
            assert_close(wrap(pair[0])(*two())[1], two()[1].double().mm(two()[1].double().T).float())
    for context in (torch.autocast("cpu", enabled=False), torch.autocast("cpu", torch.float16)):
        with pytest.raises(RuntimeError, match=r"not under autocast to torch\.bfloat16"), context, torch.no_grad():
            pair[0](*two())


def test_buckets_may_differ_in_which_gradients_are_one_tensor(tmp_path, pair_of):
    task = task_of(tmp_path, module_of("return [(x + y).tanh()]"), dims=["rows=2:70"])
    apart = task_of(tmp_path, module_of("return [(x * 2 - x + y).tanh()]"), dims=["rows=2:70"])
    small, large = (built_for(own.sized(each)) for own, each in zip((task, apart), buckets(task.dims), strict=True))
    assert [len(set(each.backward.gradients.values())) for each in (small, large)] == [1, 2]
    pair = pair_of(task, combine(dict(zip(buckets(task.dims), (small, large), strict=True))))
    for rows in (3, 30):
        assert_trains_alike(pair, make=partial(two, rows))
    with pytest.raises(TaskError, match="depends on the sizes"):
        combine(dict(zip(buckets(task.dims), (replace(small, backward=None), large), strict=True)))


def test_a_saved_tensor_is_freed_during_the_backward(pair, monkeypatch):
    training, alive = type(pair[0]).forward.__globals__["TRAINING"], []
    run_backward = training.run_backward

    def watched(saved, cotangents):
        results, references = run_backward(saved, cotangents), [*map(weakref.ref, saved)]
        del saved
        alive.extend(each() is not None for each in references)
        return results

    monkeypatch.setattr(training, "run_backward", watched)
    step(pair[0], draw())
    assert not all(alive)


def test_one_file_trains_over_a_range_of_sizes(tmp_path, pair_of):
    source = module_of("return [self.linear(x).tanh() + y + self.shift]")
    task = task_of(tmp_path, source, dims=["rows=1:70"])
    pair = pair_of(task, combine({each: built_for(task.sized(each)) for each in buckets(task.dims)}))
    for rows in (1, 2, 8, 9, 70):
        assert_trains_alike(pair, make=partial(two, rows))
    graph = torch.compile(pair[0], backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (9, 33, 3):
        assert_trains_alike((graph, pair[1]), make=partial(two, rows))
