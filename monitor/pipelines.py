"""Shorter ways through numba's compiler, which halve the first start.

numba optimises every function twice, together with everything below it, emits machine code for each, and
does so again for every literal argument. Only the kernels that Python calls need any of that, and once.
"""

from typing import Any, TypeVar

import numba
from llvmlite import binding as llvm
from numba.core import codegen, compiler, types

Function = TypeVar("Function")


class _NoEngine:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def set_env(self, *_: object) -> None:
        """There is no machine code to point at the environment."""


class _OptimisedOnce(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = True
        options.loop_unrolling = False  # most loops are over a handful of enrolments
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _ForLinkingOnly(_OptimisedOnce):
    @property
    def codegen(self) -> _NoEngine:
        return _NoEngine(self._codegen)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    library: type = _OptimisedOnce

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _CalleeCompiler(KernelCompiler):
    library = _ForLinkingOnly


def callee(function: Function, options: dict[str, Any]) -> Function:
    compiled = numba.njit(no_cpython_wrapper=True, pipeline_class=_CalleeCompiler, **options)(function)
    template_for = compiled.get_call_template

    def widened(kind: Any) -> Any:
        return types.int64 if isinstance(kind, types.Integer) else types.misc.unliteral(kind)

    compiled.get_call_template = lambda kinds, keywords: template_for(tuple(map(widened, kinds)), keywords)
    return compiled  # type: ignore[no-any-return]
