"""A scripted compiler, judge and model server, so that the search's decisions can be tested exactly and quickly."""

import json
import re
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from hotloop.agents.llm import briefing, client
from hotloop.agents.search import writer
from hotloop.agents.search.optimize import search
from hotloop.agents.search.options import Options
from hotloop.memory.events import read_events
from hotloop.memory.store import Memory
from hotloop.tasks import Task
from hotloop.tools import compiler
from hotloop.tools.compiler import Argument, Built, Compiled, Illegal, Recipe, Strategy
from hotloop.tools.ir.program import Program
from hotloop.tools.judge import Certificate
from hotloop.tools.judge.certificate import text_hash
from hotloop.tools.judge.results import Baseline, Baselines, Timing, Verdict
from hotloop.tools.target import Target

BASELINE_US = 100.0
TASK = Task(
    name="double",
    source="""
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x
def get_inputs():
    return [torch.rand(4, 8)]
def get_init_inputs():
    return []
""",
)


class World:
    """A kernel's text says how it behaves: `us=40` is its time, and words such as `wrong` are its faults."""

    def __init__(self, folder):
        self.folder = folder
        self.target = Target("cpu", "Test CPU", "x86_64", 2)
        self.memory = Memory(folder.parent / "memory.sqlite")
        self.judge = self.compilers = self
        self.strategies = []
        self.behaviour = lambda knobs: knobs["text"]
        self.degenerate = False
        self.gpu_seconds = 0.0
        self.calls = []
        self.compiled = []
        self.before_verdict = lambda: None

    def offer(self, **texts):
        self.strategies = [
            Strategy(name, "", {}, tuple({"text": text} for text in seeds)) for name, seeds in texts.items()
        ]

    def search(self, control=None, own_kernel=None, stake=None, **options):
        options = Options(**{"effort": "quick", **options})
        task = TASK.model_copy(update={"gradients": (0,)}) if options.backward else TASK
        return search(task, options, self, self.folder, control=control, own_kernel=own_kernel, stake=stake)

    def events(self, kind):
        return [event for event in read_events(self.folder / "events.jsonl") if event.kind == kind]

    def judged(self, stage):
        return [text for called, text, _ in self.calls if called == stage]

    def build(self, trace, target, knobs):
        return self.rebuild(trace, target, Recipe((self.behaviour(knobs),)))

    def rebuild(self, trace, target, recipe):
        (text,) = recipe.moves
        if "illegal" in text:
            raise Illegal("these knobs do not fit")
        if "bug" in text:
            raise KeyError("loop")
        module = SimpleNamespace(unit=compiler.CompileUnit, for_editing=lambda: text)
        return Built(recipe, "", text, (), "out[0]", (), (), "algebraic" in text, {"flops": 32.0}, module=module)

    def submit(self, unit):
        self.compiled.append(source := unit.code)
        job = Future()
        job.set_result(Compiled({"spills": 9000.0 * ("spills" in source)}, "no luck" if "broken" in source else None))
        return job

    def forget(self):
        return None

    cancel_waiting = forget

    @contextmanager
    def open(self, task, meanwhile, **rules):
        if meanwhile:
            meanwhile()
        self.strides = []
        self.baselines = Baselines(
            entries=(
                Baseline(name="eager", median_us=200.0),
                Baseline(name="compile", median_us=BASELINE_US, peak_bytes=100 << 20),
            ),
            **{"fastest": "compile", "fastest_us": BASELINE_US, "eager_us": 200.0, "compile_us": BASELINE_US},
            **{"tolerance": 1e-7, "degenerate": self.degenerate, "bytes": 1, "flops": 1, "floor_us": 1, "limit_us": 1},
        )
        yield self

    def measure(self, source, trusted):
        return self._verdict("measure", source, trusted, "wrong" in source)

    def verify(self, source, trusted):
        return self._verdict("verify", source, trusted, "subtle" in source)

    def certify(self, path, trusted):
        source = path.read_text()
        verdict = self._verdict("certify", source, trusted, "subtle" in source)
        return Certificate.model_construct(verdict=verdict, kernel=str(path), kernel_hash=text_hash(source))

    def _verdict(self, stage, source, trusted, wrong):
        self.before_verdict()
        self.calls.append((stage, source.strip(), trusted))
        self.gpu_seconds += 1.0
        if wrong:
            return Verdict(outcome="wrong", reason="row 3 is off by 7")
        time_us = float(re.search(r"us=([\d.]+)", source)[1])
        speedup = BASELINE_US / time_us
        timing = Timing(method="", baseline="compile", candidate_us=(), interval=(0.97 * speedup, 1.03 * speedup))
        peak_bytes = int(mib[1]) << 20 if (mib := re.search(r"mib=(\d+)", source)) else None
        return Verdict(
            outcome="accepted", reason="", median_us=time_us, speedup=speedup, timing=timing, peak_bytes=peak_bytes
        )


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path / "run")
    lowered, exported = (
        SimpleNamespace(arguments=(Argument("input", 0),), program=Program({}, (), (), ()), written=()),
        SimpleNamespace(returns="out[0]"),
    )
    trace = SimpleNamespace(
        structure="map", ir="y[i] = 2 * x[i]", lowered=lowered, with_library=lowered, exported=exported
    )
    trace.with_strides = lambda strides: trace
    trace.copying = lambda: trace.lowered
    monkeypatch.setattr(compiler, "trace", lambda *given, **training: trace)
    monkeypatch.setattr(briefing, "show", lambda program: trace.ir)
    monkeypatch.setattr(compiler, "strategies", lambda *arguments: world.strategies)
    monkeypatch.setattr(compiler, "build", world.build)
    monkeypatch.setattr(compiler, "rebuild", world.rebuild)
    monkeypatch.setattr(writer, "kernel_source", lambda task, built: built.source)
    return world


class ModelServer(ThreadingHTTPServer):
    """Speaks OpenAI's protocol on loopback. `script(request)` gives each reply, made by `says` or `fails`."""

    key = "sk-test-0123456789abcdef"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.script = None
        self.released = threading.Event()

    def replies(self, *replies):
        """In this order, and the last one from then on."""
        waiting = list(replies)
        self.script = lambda request: waiting.pop(0) if len(waiting) > 1 else waiting[0]

    @staticmethod
    def says(content, reason="stop", prompt_tokens=100, completion_tokens=50):
        choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": reason}
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
        usage["total_tokens"] = prompt_tokens + completion_tokens
        return 200, {"id": "1", "object": "chat.completion", "model": "gpt-4o", "choices": [choice], "usage": usage}

    @staticmethod
    def fails(status, message):
        return status, {"error": {"message": message, "type": "error", "code": None}}

    def stalls(self, request):
        self.released.wait(60)
        return self.fails(500, "too late")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        status, body = self.server.script(request)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        return None


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", ModelServer.key)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(client, "BACKOFF_S", 0.001)
    with ModelServer() as server:
        server.handle_error = lambda request, address: None  # a client that gave up
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()
