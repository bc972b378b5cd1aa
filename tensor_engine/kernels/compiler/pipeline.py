"""The passes that compile a kernel, and those that compile a helper."""

import gc
from types import ModuleType
from typing import Any

from numba.core import compiler, ir, ir_utils, rewrites, ssa, transforms, typed_passes, untyped_passes
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass

from tensor_engine.kernels.compiler.entries import LoweringWithEntries
from tensor_engine.kernels.compiler.inference import RememberingTypes
from tensor_engine.kernels.compiler.libraries import HelperLibrary, KernelLibrary
from tensor_engine.kernels.compiler.stand_ins import STAND_INS

_helpers: dict[Any, Any] = {}


@register_pass(mutates_CFG=False, analysis_only=False)
class _UseStandIns(FunctionPass):
    """A numba pass that redirects calls of functions such as `min` and `np.empty` to versions that compile faster.

    `STAND_INS` has those versions. Calls with keyword arguments are left alone.
    """

    _name = "tensor_engine_stand_ins"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            # This has each variable's global value, and the statement that loads it.
            known: dict[str, tuple[Any, Any]] = {}
            for statement in block.find_insts(ir.Assign):
                value, name = statement.value, statement.target.name
                if isinstance(value, ir.Global) and statement.target.is_temp:
                    known[name] = value.value, statement
                elif not isinstance(value, ir.Expr):
                    continue
                elif value.op == "getattr" and isinstance(module := known.get(value.value.name, [0])[0], ModuleType):
                    known[name] = getattr(module, value.attr, None), statement
                elif value.op == "call" and value.func.name in known and not value.kws:
                    function, loading = known[value.func.name]
                    if id(function) in STAND_INS and loading.target.is_temp:
                        loading.value = ir.Global(function.__name__, STAND_INS[id(function)], loading.loc)
        return True


# numba's forms of the next three passes each end by working out the lifetimes of all variables, which nothing reads.
@register_pass(mutates_CFG=True, analysis_only=False)
class _FindConstants(untyped_passes.GenericRewrites):
    _name = "tensor_engine_constants"

    def run_pass(self, state: Any) -> bool:
        blocks = state.func_ir.blocks
        for make in rewrites.rewrite_registry.rewrites["before-inference"]:
            rewrite = make(state)
            for label in blocks:
                while rewrite.match(state.func_ir, blocks[label], state.typemap, state.calltypes):
                    blocks[label] = rewrite.apply()
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _AssignOnce(untyped_passes.ReconstructSSA):
    _name = "tensor_engine_ssa"

    def run_pass(self, state: Any) -> bool:
        # LLVM may take a loop that has several ways back to its start for two loops, one inside the other.
        state.func_ir.blocks = transforms.canonicalize_cfg(state.func_ir.blocks)
        state.func_ir = ssa.reconstruct_ssa(state.func_ir)
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _StripPhis(typed_passes.PreLowerStripPhis):
    _name = "tensor_engine_strip_phis"

    def run_pass(self, state: Any) -> bool:
        state.func_ir = self._strip_phi_nodes(state.func_ir)
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _InferTypes(typed_passes.NopythonTypeInference):
    _name = "tensor_engine_types"

    def run_pass(self, state: Any) -> bool:
        context, state.typingctx = state.typingctx, RememberingTypes(state.typingctx)
        try:
            return super().run_pass(state)
        finally:
            state.typingctx = context


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lower(typed_passes.NativeLowering):
    _name = "tensor_engine_lowering"
    lowering_class = LoweringWithEntries


_PASSES: list[Any] = [
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    _UseStandIns,
    untyped_passes.RewriteSemanticConstants,
    untyped_passes.DeadBranchPrune,
    _FindConstants,
    _AssignOnce,
    _InferTypes,
    _StripPhis,
    _Lower,
    typed_passes.NoPythonBackend,
]


class KernelCompiler(compiler.Compiler):
    """numba's pipeline, without the passes that kernels have no use for.

    So a kernel cannot have inner functions, comprehensions, `yield`, `with`, `isinstance` or exceptions with
    variable messages, and cannot call overloads that numba must inline.
    """

    library_class = KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        # Compiling makes millions of objects that live until it ends, and searching them takes a tenth of its time.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            result = super().compile_extra(function)
            # What is let go now is freed by the next small collection. Later it would take one of the whole heap.
            result.fndesc.typemap = result.fndesc.calltypes = None
            self.state.update(bc=None, func_ir=None, typemap=None, calltypes=None)
            return result
        finally:
            if was_collecting:
                gc.enable()

    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.library = self.library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        manager = PassManager("nopython")
        for each in _PASSES:
            manager.add_pass(each, each.name())
        # Otherwise the lifetimes of all variables are worked out after every pass. The passes that need them do that.
        manager._ENFORCING = False
        manager.finalize()
        return [manager]


class HelperCompiler(KernelCompiler):
    """A numba pipeline for functions that only compiled code calls, which stops at LLVM code that can be linked in.

    Each function is compiled once for each set of argument types and options.
    """

    library_class = HelperLibrary

    def compile_extra(self, function: Any) -> Any:
        key = function, tuple(self.state.args), self.state.flags.summary()
        if key not in _helpers:
            self.state.flags.no_compile = True
            result = super().compile_extra(function)
            # Callers find a helper's code by its entry point. There is none, but any unique built-in method will do.
            entry_point = [].copy  # type: ignore[var-annotated]
            self.state.targetctx.insert_user_function(entry_point, result.fndesc, [result.library])
            _helpers[key] = result._replace(entry_point=entry_point)
        return _helpers[key]._replace(metadata={})
