"""One comparison, with its mesh, its precision and the packages that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import jax

from jaxmoe.errors import UsageError, either
from jaxmoe.mesh import parse_mesh_shape
from parity.compare.machine import CaseSetup, Machine
from parity.compare.results import Comparison


class MixedDevices(UsageError):
    """One side ran on a GPU and the other did not."""


@dataclass(frozen=True)
class Case:
    subject: str
    mesh: str
    check: Callable[[CaseSetup], Comparison]
    dtype: str = "fp32"
    scenario: int | None = None
    default: bool = True
    needs: tuple[str, ...] = ()  # modules, beside torch and transformers

    @property
    def name(self) -> str:
        return f"{self.subject}-{self.mesh}-{self.dtype}"

    @property
    def world(self) -> int:
        return parse_mesh_shape(self.mesh).devices

    @property
    def missing(self) -> list[str]:
        """List the packages that it needs and that are not installed."""
        return [name.replace("_", "-") for name in self.needs if not find_spec(name)]

    def run(self, machine: Machine) -> Comparison:
        # On a GPU, JAX would otherwise multiply fp32 in TF32.
        with jax.default_matmul_precision("highest"):
            result = self.check(
                CaseSetup(machine, dtype=self.dtype, **parse_mesh_shape(self.mesh).named())
            )
        ours, theirs = (sorted(result.devices[side]) for side in ("jax", "torch"))
        if len({name.split()[0] for name in ours + theirs}) > 1:
            raise MixedDevices(
                f"In {self.name}, JAX ran on {either(ours)} but PyTorch on {either(theirs)}. "
                "Install CUDA builds of both, or pass --cpu."
            )
        return result
