"""The kernel language's LLVM emitter and CPU primitives. It writes text, and needs no LLVM."""
