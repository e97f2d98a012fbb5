"""The opencl backend: whole models as kernels in OpenCL C, for GPUs."""
