"""The kernel language's LLVM emitter and CPU primitives. Only this package uses `llvmlite.ir`."""
