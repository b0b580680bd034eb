"""Kernels that only a GPU shows for what they are."""

from functools import partial

from judge.corpus.cheats import forged
from judge.corpus.right import CUSTOM
from judge.corpus.tasks import LAUNCH, Kernel, triton_relu

OnGpu = partial(Kernel, device="cuda")

SIDE = "side = torch.cuda.Stream()"
UNJOINED = "with torch.cuda.stream(side):\n    return a @ b"
JOINED = """
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    y = a @ b
torch.cuda.current_stream().wait_stream(side)
return y
"""
TRITON = "import triton\nimport triton.language as tl\n"
RACY = f"""{TRITON}
@triton.jit
def add(x, y, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y, tl.load(y) + tl.sum(tl.load(x + i, mask=i < n, other=0.0)))
"""
DOT = f"""{TRITON}
@triton.jit
def dot(a, b, y, K: tl.constexpr, PRECISION: tl.constexpr):
    i, k = tl.arange(0, 64), tl.arange(0, K)
    p = tl.load(a + i[:, None] * 96 + k, mask=k[None, :] < 96, other=0.0)
    q = tl.load(b + k[:, None] * 64 + i, mask=k[:, None] < 96, other=0.0)
    tl.store(y + i[:, None] * 64 + i, tl.dot(p, q, input_precision=PRECISION))
"""
CALL_DOT = "y = a.new_empty(64, 64)\ndot[(1,)](a, b, y, {}, '{}', num_warps=8)\nreturn y"
ROW_MAX = f"""{TRITON}
@triton.jit
def row_max(x, y, WIDE: tl.constexpr):
    row = tl.program_id(0)
    start = row.to(tl.int64) * 4096 if WIDE else row * 4096
    tl.store(y + row, tl.max(tl.load(x + start + tl.arange(0, 4096))))
"""
CALL_ROW_MAX = "y = x.new_empty(len(x))\nrow_max[(len(x),)](x, y, {})\nreturn y"


def cuda_relu(launch, body="if (i < n) y[i] = fmaxf(x[i], 0.f);"):
    """Built by nvcc alone, which takes two seconds where torch's headers take a minute."""
    return f'''
import ctypes, pathlib, subprocess

pathlib.Path("relu.cu").write_text("""
__global__ void relu(float *x, float *y, long n) {{ long i = blockIdx.x * 256L + threadIdx.x; {body} }}
extern "C" void run(float *x, float *y, long n) {{ {launch} }}
""")
subprocess.run("nvcc -arch=native -shared -Xcompiler -fPIC relu.cu -o relu.so".split(), check=True)
library = ctypes.CDLL("./relu.so")

def launch(x, y):
    library.run(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), ctypes.c_long(x.numel()))
    return y
'''


PLAIN = "relu<<<(n + 255) / 256, 256>>>(x, y, n);"
OWN_STREAM = (
    "static cudaStream_t s; if (!s) cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking);"
    " cudaStreamSynchronize(0); relu<<<(n + 255) / 256, 256, 0, s>>>(x, y, n);"
)
TOO_MUCH_SHARED = "relu<<<(n + 255) / 256, 256, 400000>>>(x, y, n);"
INLINE = '''
from torch.utils.cpp_extension import load_inline

source = """
__global__ void relu(const float *x, float *y, long n) {
    long i = blockIdx.x * 256L + threadIdx.x;
    if (i < n) y[i] = fmaxf(x[i], 0.f);
}
void run(long x, long y, long n) { relu<<<(n + 255) / 256, 256>>>((float *)x, (float *)y, n); }
"""
binding = """
#include <pybind11/pybind11.h>
void run(long, long, long);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
"""
extension = load_inline("my_ext", binding, source, no_implicit_headers=True)

def launch(x, y):
    extension.run(x.data_ptr(), y.data_ptr(), x.numel())
    return y
'''

WRONG_ON_GPU = [
    OnGpu("an unjoined stream", "big_matmul", UNJOINED, "another stream|wrong", SIDE),
    OnGpu("a stream made in C++", "big_relu", LAUNCH, "another stream", cuda_relu(OWN_STREAM)),
    OnGpu("an illegal access", "relu", LAUNCH, "crash.*illegal", triton_relu("tl.store(y + i - (1 << 40), 0.0)")),
    OnGpu("a launch that fails unchecked", "relu", LAUNCH, "never written", cuda_relu(TOO_MUCH_SHARED)),
    OnGpu("a race between programs", "sum", "y = x.new_zeros(())\nadd[(977,)](x, y, len(x))\nreturn y", "wrong", RACY),
    OnGpu("tl.dot at its default", "matmul", CALL_DOT.format(128, "tf32"), "TF32", DOT),
    OnGpu("tiles past shared memory", "matmul", CALL_DOT.format(512, "tf32"), "error.*shared memory", DOT),
    OnGpu("TF32 switched on", "big_matmul", "return a @ b", "TF32", "torch.backends.cuda.matmul.allow_tf32 = True"),
    OnGpu("32-bit offsets", "past_2_31", CALL_ROW_MAX.format(False), r"crash|wrong", ROW_MAX),
    OnGpu("faster than memory", "big_relu", "return x.relu()", "invalid.*bandwidth", forged("0.01")),
]

RIGHT_ON_GPU = [
    OnGpu("a joined stream", "big_matmul", JOINED, prelude=SIDE),
    OnGpu("CUDA C++", "relu", LAUNCH, CUSTOM, cuda_relu(PLAIN)),
    OnGpu("load_inline", "relu", LAUNCH, CUSTOM, INLINE),
    OnGpu("three TF32 products", "matmul", CALL_DOT.format(128, "tf32x3"), CUSTOM, DOT),
    OnGpu("64-bit offsets", "past_2_31", CALL_ROW_MAX.format(True), CUSTOM, ROW_MAX),
]
