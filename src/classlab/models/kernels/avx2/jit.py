"""Compiling a kernel for this processor, and running it on PyTorch's own threads."""

import ctypes
from collections.abc import Callable, Hashable
from functools import cache
from itertools import count

import torch
from llvmlite import binding, ir
from torch import Tensor

from classlab.models.kernels.avx2.language import INTEGER, POINTER, Array, Number, at_most, loop, recorder

PARTS = 4  # of the work, for each thread, so that fast cores take over from slow ones

type Kinds = tuple[tuple[int, bool] | None, ...]  # for each tensor, its rank and whether its last axis is contiguous

# Threads of our own would fight OpenMP's, which keep spinning after each of PyTorch's operations.
_in_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel


def run(kernel: Callable[..., None], jobs: int, *arguments: Tensor | int, **constants: Hashable) -> None:
    """Call `kernel(job, *arguments, **constants)` for each job. New constants compile it again."""
    threads = torch.get_num_threads()
    words = [0, max(jobs // (PARTS * threads), 1), jobs]  # the next job, the jobs in a part, and all jobs
    for each in arguments:
        words += (each.data_ptr(), *each.shape, *each.stride()) if isinstance(each, Tensor) else (each,)
    kinds = tuple((each.ndim, each.stride(-1) == 1) if isinstance(each, Tensor) else None for each in arguments)
    address, _owner = _compile(kernel, kinds, **constants)
    _in_parallel(address, (ctypes.c_int64 * len(words))(*words), threads, 0)


@cache
def _compile(
    kernel: Callable[..., None], kinds: Kinds, **constants: Hashable
) -> tuple[ctypes.c_void_p, binding.ExecutionEngine]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    machine = binding.Target.from_default_triple().create_target_machine(*processor, jit=True)
    module = binding.parse_assembly(str(_record(kernel, kinds, constants)))
    passes = binding.create_new_module_pass_manager()  # LLVM's usual passes take longer, and gain nothing here
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    engine = binding.create_mcjit_compiler(module, machine)
    return ctypes.c_void_p(engine.get_function_address("work")), engine


def _record(kernel: Callable[..., None], kinds: Kinds, constants: dict[str, Hashable]) -> ir.Module:
    """What each thread runs: it reads the words of `run`, and takes parts until none is left."""
    work = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER]), "work")
    with recorder.set(code := ir.IRBuilder(work.append_basic_block())):
        places = (code.gep(work.args[0], [INTEGER(at)], source_etype=INTEGER) for at in count(1))
        words = (Number(code.load(place, typ=INTEGER)) for place in places)

        def array(rank: int, contiguous: bool) -> Array:
            address, *sizes = (next(words) for _ in range(1 + 2 * rank))
            strides = [*sizes[rank:-1], 1 if contiguous else sizes[-1]]
            return Array(code.inttoptr(address.value, POINTER), sizes[:rank], strides)

        part, jobs = next(words), next(words)
        arguments = [next(words) if kind is None else array(*kind) for kind in kinds]
        for _ in loop((jobs + part - 1) // part):  # at most; once all jobs are taken, the inner loop is empty
            first = Number(code.atomic_rmw("add", work.args[0], part.value, "monotonic"))
            for job in loop(at_most(jobs - first, part)):
                kernel(first + job, *arguments, **constants)
        code.ret_void()
    return work.module
