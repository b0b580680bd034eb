"""The Triton functions that only megakernels use. Most are how their programs order their work."""

from hotloop.tools.codegen.triton.prelude import jit_functions

MOST_POLLS = 1 << 23  # each is a trip to the L2 cache, so this is a few seconds

_SOURCE = f'''
def wait_for(counter, target, failed):
    """Returns when the counter reaches the target. After a few seconds it raises the flag and returns all the same."""
    polls = tl.full([], 0, tl.int32)
    waiting = polls < target
    while waiting:
        waiting = tl.atomic_add(counter, 0, sem="acquire") < target  # a loop on tl.load would be optimised away
        tl.debug_barrier()  # one thread acquired, and the others' loads must come after that
        polls += 1
        if waiting & (polls % 1024 == 0):  # once one wait has given up, the others soon do
            late = (polls >= {MOST_POLLS}).to(tl.int32)
            waiting = (tl.atomic_or(failed, late, sem="relaxed") | late) == 0

def signal_to(counter):
    tl.debug_barrier()  # one thread releases, and the others' stores must come before that
    tl.atomic_add(counter, 1, sem="release")

def take_ticket(tickets):
    return tl.atomic_add(tickets, 1, sem="relaxed")

def widen(x):
    """bfloat16 to float32. Given x.to(), LLVM unpacks a whole tile as soon as the wait ends, and it spills."""
    unpack: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return tl.inline_asm_elementwise(unpack, "=&r,=&r,r", [x], tl.float32, is_pure=False, pack=2)

def pick(turn, options):
    """options[turn], since a kernel cannot index its arguments."""
    chosen = options[0]
    for place in tl.static_range(1, len(options)):
        chosen = tl.where(turn == place, options[place], chosen)
    return chosen

def mark_time(mark):
    tl.store(mark, tl.extra.cuda.globaltimer())

def mark_start(marks):
    tl.store(marks, tl.extra.cuda.smid())
    mark_time(marks + 1)
'''
HELPERS = jit_functions(_SOURCE)
