"""Kernels for GPUs, in the kernel language, and the emitter that turns them into OpenCL C."""
