"""How fast this machine can read memory and multiply, measured with loops that do nothing else."""

import ctypes
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import repeat
from typing import NamedTuple

import numpy as np
from llvmlite import binding, ir

from splitserve.kernels.cpu.compiler import target_machine
from splitserve.kernels.cpu.target import Target

_BUFFER_BYTES = 1 << 30
_LINE = 64
_STREAMS = (1, 2, 4, 8)
"""How many places a thread reads at once. Which is fastest depends on the processor's prefetchers."""
_FMA_STEPS = 10_000_000
_I64, _I32, _F32 = ir.IntType(64), ir.IntType(32), ir.FloatType()


class Ceilings(NamedTuple):
    read_bytes_per_s: float = 0.0
    flop_per_s: float = 0.0

    def best(self, other: "Ceilings") -> "Ceilings":
        return Ceilings(*map(max, self, other))


class CeilingProbe:
    def __init__(self, threads: int) -> None:
        target = Target.host()
        # Enough independent sums to hide the FMA's latency, and few enough to stay in registers.
        self.lanes, self.chains = target.tiling.lanes, target.tiling.accumulators
        module = ir.Module()
        _emit_fma(module, self.lanes, self.chains)
        for streams in _STREAMS:
            _emit_read(module, streams)
        machine = target_machine(target)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        self._engine.finalize_object()
        self._threads = threads
        self._share = _BUFFER_BYTES // threads // 4096 * 4096
        self._buffer = np.ones(self._share * threads + _LINE, np.uint8)
        self._check_loops()

    def _check_loops(self) -> None:
        """A loop that the compiler had shortened would be credited with work that it does not do."""
        words = np.arange(5000, dtype=np.int64)
        aligned = words[-words.ctypes.data % _LINE // 8 :][:4096]
        sums = {self.read(aligned.ctypes.data, aligned.nbytes, streams) for streams in _STREAMS}
        if sums != {aligned.sum()} or self.multiply(1000) != 1000 * self.lanes * self.chains:
            raise RuntimeError("the ceiling loops skip some of their work")

    def measure(self) -> Ceilings:
        """The best of a few tries, since noise only ever adds time. It takes about a second."""
        start = self._buffer.ctypes.data + -self._buffer.ctypes.data % _LINE
        starts = [start + thread * self._share for thread in range(self._threads)]
        with ThreadPoolExecutor(self._threads) as pool:

            def seconds(work: Callable[..., float], *arguments: Iterable[int]) -> float:
                began = time.perf_counter()
                list(pool.map(work, *arguments))
                return time.perf_counter() - began

            read_s = min(seconds(self.read, starts, repeat(self._share), repeat(n)) for n in _STREAMS * 3)
            fma_s = min(seconds(self.multiply, [_FMA_STEPS] * self._threads) for _ in range(10))
        flop = 2 * self.lanes * self.chains * _FMA_STEPS
        return Ceilings(self._threads * self._share / read_s, self._threads * flop / fma_s)

    def read(self, address: int, size: int, streams: int) -> int:
        """The sum of the 64-bit words in a range that starts on a cache line."""
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
        function = signature(self._engine.get_function_address(f"read{streams}"))
        return int(function(size // _LINE // streams, address))

    def multiply(self, steps: int) -> float:
        """Every FMA adds 1 to each lane of a sum. Returns the total added, while floats can count it."""
        signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64, ctypes.c_float, ctypes.c_float)
        return float(signature(self._engine.get_function_address("fma"))(steps, 1.0, 1.0))


def _loop(
    builder: ir.IRBuilder,
    count: ir.Value,
    initial: list[ir.Value],
    step: Callable[[ir.Value, list[ir.Value]], list[ir.Value]],
) -> list[ir.Value]:
    """Carries values through `count` steps, in registers."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index, *carried = phis = [builder.phi(value.type) for value in (_I64(0), *initial)]
    updated, following = step(index, carried), builder.add(index, _I64(1))
    for phi, first, later in zip(phis, (_I64(0), *initial), (following, *updated), strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(later, body)
    builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    builder.position_at_end(after)
    return updated


def _total(builder: ir.IRBuilder, add: Callable[..., ir.Value], vectors: list[ir.Value]) -> ir.Value:
    vector = reduce(add, vectors)
    return reduce(add, [builder.extract_element(vector, _I32(lane)) for lane in range(vector.type.count)])


def _emit_fma(module: ir.Module, lanes: int, chains: int) -> None:
    floats = ir.VectorType(_F32, lanes)
    fma = ir.Function(module, ir.FunctionType(floats, [floats] * 3), f"llvm.fma.v{lanes}f32")
    function = ir.Function(module, ir.FunctionType(_F32, [_I64, _F32, _F32]), "fma")
    builder = ir.IRBuilder(function.append_basic_block())
    zeros = ir.VectorType(_I32, lanes)([0] * lanes)
    x, y = (
        builder.shuffle_vector(builder.insert_element(floats(None), arg, _I32(0)), floats(None), zeros)
        for arg in function.args[1:]
    )
    # Sums that started equal could be merged into one by the compiler.
    initial = [floats([float(chain)] * lanes) for chain in range(chains)]
    sums = _loop(
        builder, function.args[0], initial, lambda _, sums: [builder.call(fma, [x, y, s]) for s in sums]
    )
    builder.ret(builder.fsub(_total(builder, builder.fadd, sums), _F32(float(lanes * sum(range(chains))))))


def _emit_read(module: ir.Module, streams: int) -> None:
    line = ir.VectorType(_I64, _LINE // 8)
    function = ir.Function(module, ir.FunctionType(_I64, [_I64, line.as_pointer()]), f"read{streams}")
    builder = ir.IRBuilder(function.append_basic_block())
    lines, base = function.args
    starts = [builder.gep(base, [builder.mul(lines, _I64(stream))]) for stream in range(streams)]

    def step(index: ir.Value, sums: list[ir.Value]) -> list[ir.Value]:
        loaded = [builder.load(builder.gep(start, [index]), align=_LINE) for start in starts]
        return [reduce(builder.add, loaded, sums[0])]

    builder.ret(_total(builder, builder.add, _loop(builder, lines, [line([0] * line.count)], step)))
