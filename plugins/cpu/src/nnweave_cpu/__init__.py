"""The nnweave backend for CPUs: a JIT compiler on LLVM, which also exports ahead of time."""
