"""The ring by its addresses, for a streaming consumer's PTX.

Gluon would make a consumer's warps meet at each barrier. Here each waits and arrives on its own.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from lineal.kernels.compat import barrier
from lineal.kernels.hopper.shared import Ring, flat_layout, lane_layout
from lineal.kernels.widening import word_of


class Addresses(NamedTuple):
    tokens: Any
    weights: Any
    full: Any
    empty: Any


@gluon.jit
def allocate_barriers():
    """Where `addresses_of` can find them."""
    room = gl.allocate_shared_memory(gl.int32, [8, 32], gl.NVMMASharedLayout(128, 32, rank=2))
    return room._reinterpret(gl.int64, [128, 1], mbarrier.MBarrierLayout())


@gluon.jit
def _first_word(buffer):
    WORDS: gl.constexpr = buffer.numel * buffer.dtype.primitive_bitwidth // 32
    words = buffer._reinterpret(gl.int32, [WORDS // 128, 128], flat_layout())
    return words.index(0).slice(0, 1).load(lane_layout(4)).item()


@gluon.jit
def addresses_of(tokens, weights, full, empty):
    """Triton does not tell where it puts a buffer, but a swizzled one begins at a whole KiB. So
    while shared memory holds nothing yet, each KiB gets its own address as its first word."""
    word_of(
        """{
        .reg .pred inside;
        .reg .b32 size, address;
        mov.u32 size, %dynamic_smem_size;
        setp.lt.u32 inside, $1, size;
        mov.u32 address, global_smem;
        add.u32 address, address, $1;
        @inside st.shared.b32 [address], address;
        } // $0""",
        (1024 * gl.arange(0, 256, lane_layout(4)),),
        False,
    )
    barrier()
    found = _first_word(tokens), _first_word(weights), _first_word(full), _first_word(empty)
    barrier()
    return Addresses(*found)


@gluon.jit
def from_lane(word, lane):
    return word_of("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", (word, gl.to_tensor(lane)), False)


@gluon.jit
def for_consumer(ring):
    """After a shuffle the assembler knows that a warp has one value, which saves registers.
    The stages' addresses become those of the instruction's descriptors, in units of 16 bytes."""
    tokens, weights, full, empty = [from_lane(address, 0) for address in ring.addresses]
    return Ring(*ring[:-1], Addresses(tokens >> 4 & 0x3FFF, weights >> 4 & 0x3FFF, full, empty))


@gluon.jit
def expect(ring, stage, size):
    """The loader's arrival. Gluon would take only a constant size."""
    word_of(
        """{
        .reg .pred first;
        setp.eq.u32 first, $3, 0;
        @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;
        } // $0""",
        (
            ring.addresses.full + 8 * stage,
            gl.to_tensor(size),
            gl.arange(0, 32 * gl.num_warps(), lane_layout(gl.num_warps())),
        ),
        False,
    )


@gluon.jit
def is_full(ring, stage, phase):
    return word_of(
        """{
        .reg .pred done;
        mbarrier.test_wait.parity.shared::cta.b64 done, [$1], $2;
        selp.b32 $0, 1, 0, done;
        }""",
        (ring.addresses.full + 8 * stage, phase),
        False,
    )


@gluon.jit
def wait_until_full(ring, stage, phase, is_known=0):
    word_of(
        """{
        .reg .pred done;
        setp.ne.u32 done, $3, 0;
        WAIT: @!done mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
        @!done bra.uni WAIT;
        } // $0""",
        (ring.addresses.full + 8 * stage, gl.to_tensor(phase), gl.to_tensor(is_known)),
        False,
    )


@gluon.jit
def release(ring, stage):
    word_of(
        """{
        .reg .pred chosen;
        elect.sync _|chosen, -1;
        @chosen mbarrier.arrive.shared::cta.b64 _, [$1];
        } // $0""",
        (ring.addresses.empty + 8 * stage,),
        False,
    )
