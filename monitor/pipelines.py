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


def _index_as_given(context: Any, builder: Any, kind: Any, index: Any, _: Any) -> Any:
    """In a kernel a negative index does not count from the end. Testing for one took 6% of the fold."""
    return context.cast(builder, index, kind, types.intp)


class KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    library: type = _OptimisedOnce

    def compile_extra(self, function: Any) -> Any:
        from numba.np import arrayobj  # slow to import, and not needed for cached kernels

        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        usual, arrayobj.fix_integer_index = arrayobj.fix_integer_index, _index_as_given
        try:
            return super().compile_extra(function)
        finally:
            arrayobj.fix_integer_index = usual


class _CalleeCompiler(KernelCompiler):
    library = _ForLinkingOnly


class _NeverInlined(_ForLinkingOnly):
    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if self.name in function.name and not function.is_declaration:
                function.attributes.add("noinline")
        super().add_ir_module(module)


class _OutlineCompiler(KernelCompiler):
    library = _NeverInlined


def callee(function: Function, options: dict[str, Any], may_inline: bool = True) -> Function:
    pipeline = _CalleeCompiler if may_inline else _OutlineCompiler
    compiled = numba.njit(no_cpython_wrapper=True, pipeline_class=pipeline, **options)(function)
    template_for = compiled.get_call_template

    def widened(kind: Any) -> Any:
        return types.int64 if isinstance(kind, types.Integer) else types.misc.unliteral(kind)

    compiled.get_call_template = lambda kinds, keywords: template_for(tuple(map(widened, kinds)), keywords)
    return compiled  # type: ignore[no-any-return]
