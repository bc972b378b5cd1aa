"""Loading saved machine code, with as little of numba's compiler as it needs.

Before it loads any code, numba imports its whole compiler and scipy.linalg, and compiles its run-time library. It then
parses each kernel's LLVM code, and imports the modules of the functions that were linked into it. For a small job
that adds up to more than half a second in every process.
"""

import copy
import functools
from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import CodeLibrary, JITCodeLibrary
from numba.core.runtime import _nrt_python  # type: ignore[attr-defined]


class _SavedLibrary(JITCodeLibrary):
    """Machine code from the cache. Its LLVM code is parsed only if a kernel that calls it is compiled."""

    def __init__(self, codegen: Any, name: str, machine_code: bytes, bitcode: bytes) -> None:
        CodeLibrary.__init__(self, codegen, name)  # The classes in between would make an LLVM module, and search it.
        self.machine_code, self.bitcode, self._finalized = machine_code, bitcode, True
        codegen._engine._ee.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        codegen._engine.finalize_object()

    @classmethod
    def _unserialize(cls, codegen: Any, state: Any) -> Any:
        name, _, code = state
        return cls(codegen, name, *code)

    def get_pointer_to_function(self, name: str) -> int:
        is_defined = name.encode() + b"\0" in self.machine_code
        return self.codegen._engine.get_function_address(name) if is_defined else 0

    def _get_module_for_linking(self) -> Any:
        return llvm.parse_bitcode(self.bitcode)


@functools.cache
def loading_context(context: Any) -> Any:
    """Return a copy of numba's target context that can load cached machine code without importing numba's compiler."""
    for name, address in _nrt_python.c_helpers.items():  # These allocate arrays. The names are those that numba gives.
        llvm.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)
    codegen = copy.copy(context.codegen())
    codegen._library_class = _SavedLibrary
    return context.subtarget(_internal_codegen=codegen)


def without_empty_environments(saved: Any) -> Any:
    """Return numba's serialised form of a compiled function without those of its environments that hold no constants.

    An environment holds the Python objects that compiled code refers to, and loading one imports its module.
    """
    *rest, environments = saved
    return *rest, tuple(each for each in environments if each.consts)
