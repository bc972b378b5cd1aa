"""Optimising a kernel once, together with its helpers.

numba optimises each function by itself, then twice more with the helpers that it calls, and makes machine code for
each helper too. Here a helper stays as plain LLVM code until it is linked into a kernel.
"""

from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.runtime import rtsys


class KernelLibrary(JITCodeLibrary):
    """A numba code library that optimises a compiled function only once, after the functions it calls are linked in."""

    #: Whether the function, or one that it calls, can end with an exception.
    may_raise = False

    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:  # Where the run-time library fails, its caller raises.
            self.may_raise |= getattr(library, "may_raise", True)
        super().add_linking_library(library)

    def add_ir_module(self, module: Any) -> None:
        if module.name == "wrapper":  # The entry point only unpacks arguments.
            for function in module.functions:
                if not function.is_declaration:
                    function.attributes.add("noinline")
                    function.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(self.codegen.target_data)

    def _optimize_final_module(self) -> None:
        # A loop that counts references to arrays cannot be vectorised, so those counts are removed first. That needs
        # the helpers to be inlined, and the variables to be in registers.
        first = llvm.create_new_module_pass_manager()
        first.add_global_dead_code_eliminate_pass()
        first.add_sroa_pass()
        first.add_always_inliner_pass()
        first.add_sroa_pass()
        first.add_instruction_combine_pass()
        first.add_simplify_cfg_pass()
        first.add_refprune_pass()
        first.run(self._final_module, self.codegen._pass_builder())
        full, builder = self.codegen._module_pass_manager()
        full.run(self._final_module, builder)


class HelperLibrary(KernelLibrary):
    """A numba code library for a function that only compiled code calls. It is left as LLVM code, to be linked in."""

    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:  # Every kernel links that itself.
            super().add_linking_library(library)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
