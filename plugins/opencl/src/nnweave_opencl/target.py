"""All of a device that decides the code for it."""

from dataclasses import dataclass

from nnweave_opencl.families import Family


@dataclass(frozen=True)
class Target:
    family: Family
    threads: int
    """The most in a work-group; a power of two."""
    local_bytes: int
    argument_bytes: int
    """Of all arguments of a kernel."""
    compute_units: int
    has_float64: bool
    divides_exactly: bool

    @property
    def sharers(self) -> int:
        return min(self.family.sharers, self.threads)

    @property
    def build_options(self) -> list[str]:
        return [
            "-cl-std=CL1.2",
            "-w",  # some drivers print their count of warnings
            *["-cl-fp32-correctly-rounded-divide-sqrt"] * self.divides_exactly,
        ]
