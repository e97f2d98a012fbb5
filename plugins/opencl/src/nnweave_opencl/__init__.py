"""The opencl backend: whole models as kernels in OpenCL C, for GPUs."""

NO_DRIVER = (
    "no OpenCL 1.2 device was found; install your GPU's driver (on Debian: nvidia-opencl-icd, "
    "intel-opencl-icd or mesa-opencl-icd), or pocl-opencl-icd to try it on the processor"
)
