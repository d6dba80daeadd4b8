"""Launches with their arguments packed once, sent straight to the CUDA driver.

Triton's launcher parses every argument and encodes every descriptor on each call, which takes
longer than the launch. And a run of launches that keeps coming back with the same addresses, as
those of a training step do, becomes one CUDA graph. It is built node by node: a stream capture
would make a `synchronize` on any other thread fail.
"""

import ctypes
import functools
import operator
import struct
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from lineal.core.formats import CODE_DTYPES

MOST_ADDRESSES = 8192
"""Sets of addresses that are remembered, with or without a graph. A decoder layer has fifteen."""
_BUILDING_US, _SAVED_US, _LAUNCH_US = 50, 2, 7
"""What a graph costs an H100's host, and saves it on each run. Each launch adds to both."""
_SCALARS = {"i1": "?", "u1": "?", "i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f"}
_MAP_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_MAP_TYPES |= dict.fromkeys(CODE_DTYPES, 0)
_MAP_BYTES, _MAP_PROMOTION = 128, 2
_SMALL_MAP_BYTES, _LARGE_MAP_BIT = 128 << 10, 1 << 21
"""Drivers up to CUDA 13.1 may set this bit of a map's second word for a smaller matrix, which can
then fault. CUTLASS and Triton clear it too."""
_SCRATCH_POINTERS = 2
"""Triton ends each kernel's parameters with them. No kernel of ours reads one."""
_OVERLAP_ATTRIBUTE = (ctypes.c_int * 18)(6, 0, 1)
"""CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, switched on."""
_OVERLAP_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])
"""The same as CUgraphEdgeData."""

_seen: dict[tuple[Any, Any], "int | _Graph"] = {}


@functools.cache
def _cuda() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _cuda().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error in a lineal kernel: {(text.value or b'unknown').decode()}")


class Address(NamedTuple):
    """Some bytes into the buffer that has this slot in a replay."""

    slot: int
    offset: int


class Tile(NamedTuple):
    """A matrix for the copy engine."""

    address: Address
    example: int
    """An address that it once had."""
    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype


_SIZES = [(name, c_uint) for name in ("programs", "y", "z", "threads", "ty", "tz", "shared")]


class _LaunchConfig(ctypes.Structure):
    _fields_ = (*_SIZES, ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint))


class _KernelNode(ctypes.Structure):
    _fields_ = (("function", c_void_p), *_SIZES, ("parameters", c_void_p), ("rest", c_void_p * 3))


class Launch:
    """One kernel with its parameters in memory, of which each replay rewrites the addresses."""

    def __init__(self, binary: Any, programs: int, arguments: Sequence[Any]) -> None:
        self._binary, self._function = binary, c_void_p(binary.function)
        # A map also needs room to be aligned, and for its shape and strides.
        room = sum(3 * _MAP_BYTES if isinstance(x, Tile) else 8 for x in arguments)
        self._memory = ctypes.create_string_buffer(room + 8 * (_SCRATCH_POINTERS + 1))
        self._start = ctypes.addressof(self._memory)
        self._words = memoryview(self._memory).cast("B").cast("Q")
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[c_void_p, int, int]] = []
        self._small_maps: list[int] = []
        self.sizes: list[int] = []
        """Of each parameter."""
        self._offsets = [0]
        metadata = binary.metadata
        layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
        for kind, argument in zip(binary.src.signature.values(), arguments, strict=True):
            if isinstance(argument, Tile):
                self._put_map(argument, next(layouts))
            elif isinstance(argument, Address):
                self._pointers.append((self._put("Q", 0) // 8, *argument))
            elif kind != "constexpr":
                self._put(_SCALARS[kind], argument)
        for _ in range(_SCRATCH_POINTERS):
            self._put("Q", 0)
        self._parameters = (c_void_p * len(self._offsets))(
            *(self._start + n for n in self._offsets)
        )
        self._require_declared_sizes()
        self.overlaps = bool(metadata.launch_pdl)
        self._grid = programs, 1, 1, 32 * metadata.num_warps, 1, 1, metadata.shared
        attributes = ctypes.addressof(_OVERLAP_ATTRIBUTE)
        self._config = _LaunchConfig(*self._grid, None, attributes, self.overlaps)
        self._arguments = byref(self._config), self._function, self._parameters, None
        self.slots = {slot for _, slot, _ in (*self._pointers, *self._maps)}

    def _require_declared_sizes(self) -> None:
        """A later Triton may pass parameters in another way. Drivers from CUDA 12.4 can tell."""
        ask, offset, size = getattr(_cuda(), "cuFuncGetParamInfo", None), c_size_t(), c_size_t()
        for index, packed in enumerate(self.sizes) if ask else ():
            status = ask(self._function, c_size_t(index), byref(offset), byref(size))  # type: ignore[misc]
            if status or size.value != packed:
                raise RuntimeError(
                    f"this Triton passes a kernel's parameter {index} in another way than lineal "
                    "does; upgrade lineal, or install Triton 3.6 to 3.8"
                )

    def _put(self, code: str, value: Any) -> int:
        offset, size = self._offsets[-1], struct.calcsize(code)
        struct.pack_into(code, self._memory, offset, value)
        self.sizes.append(size)
        self._offsets.append(offset + max(size, 8))
        return offset

    def _put_map(self, tile: Tile, layout: dict[str, Any]) -> None:
        self._offsets[-1] += -(self._start + self._offsets[-1]) % _MAP_BYTES
        offset = self._put(f"{_MAP_BYTES}s", b"")
        place = c_void_p(self._start + offset)
        pitch, box = tile.stride[0] * tile.dtype.itemsize, layout["block_size"]
        _check(
            _cuda().cuTensorMapEncodeTiled(
                *(place, _MAP_TYPES[tile.dtype], 2, c_void_p(tile.example)),
                *((c_uint64 * 2)(*tile.shape[::-1]), (c_uint64 * 1)(pitch)),
                *((c_uint * 2)(*box[::-1]), (c_uint * 2)(1, 1)),
                *(0, layout["swizzle"], _MAP_PROMOTION, 0),
            )
        )
        self._maps.append((place, *tile.address))
        if (tile.shape[0] - 1) * pitch + (
            tile.shape[1] - 1
        ) * tile.dtype.itemsize < _SMALL_MAP_BYTES:
            self._small_maps.append(offset // 8 + 1)
        for code, numbers in (("i", tile.shape), ("q", tile.stride)):
            for number in numbers:
                self._put(code, number)

    def send(self, addresses: list[int], stream: int | None) -> None:
        """Without a stream, only write the addresses."""
        words, cuda = self._words, _cuda()
        for word, slot, offset in self._pointers:
            words[word] = addresses[slot] + offset
        for place, slot, offset in self._maps:
            if status := cuda.cuTensorMapReplaceAddress(place, c_void_p(addresses[slot] + offset)):
                _check(status)
        for word in self._small_maps:
            words[word] &= ~_LARGE_MAP_BIT
        if stream is not None:
            self._config.stream = stream
            if status := cuda.cuLaunchKernelEx(*self._arguments):
                _check(status)

    def add_to(self, graph: c_void_p, addresses: list[int]) -> c_void_p:
        self.send(addresses, None)
        node = c_void_p()
        described = _KernelNode(self._function, *self._grid, ctypes.addressof(self._parameters))
        _check(
            _cuda().cuGraphAddKernelNode_v2(byref(node), graph, None, c_size_t(0), byref(described))
        )
        return node


class Clear:
    """Zeroes for some words at the start of a buffer."""

    overlaps = False

    def __init__(self, slot: int, words: int) -> None:
        self._slot, self._words, self.slots = slot, words, {slot}

    def send(self, addresses: list[int], stream: int) -> None:
        start = c_uint64(addresses[self._slot])
        _check(_cuda().cuMemsetD32Async(start, 0, c_size_t(self._words), c_void_p(stream)))

    def add_to(self, graph: c_void_p, addresses: list[int]) -> c_void_p:
        node, context = c_void_p(), c_void_p()
        described = struct.pack("QQIIQQ", addresses[self._slot], 0, 0, 4, self._words, 1)
        _check(_cuda().cuCtxGetCurrent(byref(context)))
        _check(
            _cuda().cuGraphAddMemsetNode(byref(node), graph, None, c_size_t(0), described, context)
        )
        return node


class Launches:
    """Launches that follow one another with no work of the host between them."""

    def __init__(self, launches: Sequence[Launch | Clear]) -> None:
        self._launches, self._lock = launches, threading.Lock()
        # Addresses get a graph once the want of one has cost as much as building it will.
        further = _LAUNCH_US * (len(launches) - 1)
        self._patience = (_BUILDING_US + further) // (_SAVED_US + further)
        self._addresses_in = operator.itemgetter(*set().union(*(each.slots for each in launches)))
        self._send_graph = _cuda().cuGraphLaunch

    def send(self, tensors: object, addresses: list[int], stream: int) -> None:
        key = self, self._addresses_in(addresses)
        seen: Any = _seen.get(key, 0)
        if type(seen) is _Graph:
            if status := self._send_graph(seen.handle, c_void_p(stream)):
                _check(status)
            return
        if len(_seen) >= MOST_ADDRESSES:
            forget()
        with self._lock:
            for launch in self._launches:
                launch.send(addresses, stream)
            _seen[key] = seen + 1 if seen < self._patience else _Graph(self._launches, addresses)


class _Graph:
    def __init__(self, launches: Sequence[Launch | Clear], addresses: list[int]) -> None:
        cuda, graph, self.handle = _cuda(), c_void_p(), c_void_p()
        _check(cuda.cuGraphCreate(byref(graph), 0))
        try:
            nodes = [launch.add_to(graph, addresses) for launch in launches]
            for index in range(1, len(nodes)):
                ends, one = (byref(nodes[index - 1]), byref(nodes[index])), c_size_t(1)
                overlaps = launches[index].overlaps and isinstance(launches[index - 1], Launch)
                # Drivers before CUDA 12.3 have only ordinary edges.
                if overlaps and hasattr(cuda, "cuGraphAddDependencies_v2"):
                    _check(cuda.cuGraphAddDependencies_v2(graph, *ends, _OVERLAP_EDGE, one))
                else:
                    _check(cuda.cuGraphAddDependencies(graph, *ends, one))
            _check(cuda.cuGraphInstantiateWithFlags(byref(self.handle), graph, c_uint64(0)))
        finally:
            cuda.cuGraphDestroy(graph)
        # The driver lets a graph that is still running finish first.
        weakref.finalize(self, cuda.cuGraphExecDestroy, self.handle).atexit = False


def forget() -> None:
    _seen.clear()
