"""LLVM IR -> machine code in this process, through a cache on disk."""

from __future__ import annotations

from functools import cache

import llvmlite
import llvmlite.binding as llvm

from nnet.devices.cpu.host import Host
from nnet.devices.resources.cache import CodeCache
from nnet.errors import DeviceError


@cache
def this_host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


class Compiler:
    def __init__(self, host: Host | None = None) -> None:
        self.host = host or this_host()
        self._cache = CodeCache()
        self._machine = self._target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target_machine())
        self._engine.close = lambda: None  # never freed: a worker thread may still be running its code at exit
        self._addresses: dict[str, int] = {}

    def _target_machine(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.host.triple)
        return target.create_target_machine(self.host.cpu, self.host.features, opt=2, reloc="pic", jit=True)

    def build(self, source: str) -> int:
        """The address of the function `@main` of this module."""
        key = CodeCache.key(llvmlite.__version__, self.host, source)
        if key not in self._addresses:
            code = self._cache.get(key)
            if code is None:
                code = self.machine_code(source.replace("@main(", f"@nnet_{key}("))
                self._cache.put(key, code)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self._addresses[key] = self._engine.get_function_address(f"nnet_{key}")
        if not self._addresses[key]:
            raise DeviceError("cpu: a compiled kernel could not be loaded")
        return self._addresses[key]

    def machine_code(self, source: str) -> bytes:
        """The source is vectorised already, so the only pass it needs turns its variables into registers."""
        try:
            module = llvm.parse_assembly(source)
            module.triple, module.data_layout = self.host.triple, str(self._machine.target_data)
            module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options()))
            return self._machine.emit_object(module)
        except RuntimeError as error:
            raise DeviceError(f"cpu: a kernel failed to build: {error}") from None
