"""Two programs as a cluster. They split a sum, or each loads half of a tile and sends it to both.

Triton can do that only from 3.8 on, and only if every layout spans both programs. So the kernel is
written for one, and marks the two kinds of instruction that must reach the other. They are
rewritten in its PTX, which Triton then assembles in place of its own.
"""

import functools
import hashlib
import re
from typing import Any

from triton import knobs
from triton.experimental import gluon
from triton.runtime.cache import get_cache_manager

from lineal.kernels.elements import instruction
from lineal.kernels.launch import Kernel, Options

_MARK = "// for both"
_QUIET = r"(?:(?!\.shared|matrix|wgmma\.(?!wait)|bar\.sync|\$L__BB).)*"
"""Code that leaves shared memory alone, and that no jump enters."""
_COPY = re.compile(
    rf"{_MARK} %r\d+({_QUIET}(?:bar\.sync{_QUIET})?)(@%p\d+) "
    r"cp\.async\.bulk\.tensor\.2d\.shared::\w+(\.global\.mbarrier::complete_tx::bytes) ([^;]*);",
    re.DOTALL,
)
_MULTICAST = r"\1\2 cp.async.bulk.tensor.2d.shared::cluster\3.multicast::cluster \4, 3;"
_ARRIVAL = re.compile(
    rf"{_MARK} %r\d+({_QUIET}bar\.sync{_QUIET})(@%p\d+) mbarrier\.arrive\.shared(?:::cta)?\.b64 _, "
    rf"\[(%r\d+)\];(?:({_QUIET})bar\.sync[^;]*;(?={_QUIET}wgmma\.fence))?",
    re.DOTALL,
)
"""With the barrier that Triton puts between an arrival and a multiply. That one guards nothing,
and costs 5 %, since the other consumer's multiply is too short to hide it."""
_ARRIVALS = r"\1{}\4".format(
    "".join(
        rf"{{ .reg .b32 there; mapa.shared::cluster.u32 there, \3, {rank}; "
        r"\2 mbarrier.arrive.shared::cluster.b64 _, [there]; }"
        for rank in range(2)
    )
)


@gluon.jit
def for_both():
    """The next copy goes to both programs, or the next arrival to the barrier of each."""
    instruction("// for both $0")


@gluon.jit
def meet():
    """Wait until the other program has set up its barriers. Every warp of both must call this."""
    instruction(
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.aligned; "
        "barrier.cluster.wait.aligned; // $0"
    )


@gluon.jit
def arrive():
    instruction("barrier.cluster.arrive.relaxed.aligned; // $0")


@gluon.jit
def wait():
    instruction("barrier.cluster.wait.aligned; // $0")


@gluon.jit
def stand_by():
    """A pair that splits K meets twice at its end, which counts the warps without sums too."""
    arrive()
    wait()
    arrive()


class PairedKernel(Kernel):
    """Programs 2i and 2i + 1 are a pair. The binary says so, and is launched like any other."""

    def run(
        self, programs: int, options: Options, arguments: tuple[Any, ...], *, warmup: bool
    ) -> Any:
        with knobs.compilation.scope():
            # With the first Triton would keep no PTX, and with the second it would ignore ours.
            knobs.compilation.store_binary_only = knobs.compilation.override = False
            single = super().run(programs, options, arguments, warmup=True)
            options = options._replace(ir_override=_paired_file(single.asm["ptx"]))
            return super().run(programs, options, arguments, warmup=warmup)


def paired(ptx: str) -> str:
    ptx, entries = re.subn(r"(?m)^\.reqntid .*$", r"\g<0>\n.reqnctapercluster 2", ptx)
    ptx, copies = _COPY.subn(_MULTICAST, ptx)
    ptx, arrivals = _ARRIVAL.subn(_ARRIVALS, ptx)
    if not entries or bool(copies) != bool(arrivals) or _MARK in ptx:
        raise RuntimeError(
            "this Triton writes the matmul in another way than lineal expects; upgrade lineal, or "
            "install Triton 3.6 to 3.8"
        )
    return ptx


@functools.cache
def _paired_file(ptx: str) -> str:
    """Triton keys a binary by the file's name, so that comes from its content."""
    text = paired(ptx)
    cache = get_cache_manager(hashlib.sha256(text.encode()).hexdigest())
    return str(cache.put(text, "paired.ptx", binary=False))
