"""A parser for the HLO text of a compiled program."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)$", re.M)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_HOST_SPACE = "S(5)"
_NAME = re.compile(r"%([\w.\-]+)")
_CALLEES = re.compile(r"\b(?:body|condition|calls|to_apply|\w+_computations?)=(\{.*?\}|%[\w.\-]+)")


class ArrayType(NamedTuple):
    """An array's type. `dtype` is HLO's name for it, such as `bf16`."""

    dtype: str
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return math.ceil(self.size * self.bits / 8)


@dataclass(eq=False)
class Instruction:
    """One instruction, `%name = arrays opcode(operands), attributes`. Tuples are flattened."""

    name: str
    arrays: list[ArrayType]
    opcode: str
    operands: list["Instruction"]
    attributes: str
    on_host: bool = False  # whether any of `arrays` is in host memory

    @property
    def bytes(self) -> int:
        """Return the size of the result."""
        return sum(array.bytes for array in self.arrays)

    @property
    def callees(self) -> list[str]:
        """Return the names of the computations that it calls."""
        return _NAME.findall(" ".join(_CALLEES.findall(self.attributes)))

    @property
    def trips(self) -> int | None:
        """Return a loop's trip count, if it is known at compile time."""
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(known[1]) if known else None

    def attribute(self, key: str) -> str:
        """Return an attribute's text, without quotes or braces. A missing one is empty."""
        found = re.search(rf'\b{key} ?= ?("[^"]*"|\{{[^}}]*\}}|%?[\w.\-]+)', self.attributes)
        return found[1].strip('"%{}') if found else ""


class Program(NamedTuple):
    """A parsed HLO module. Each computation lists its instructions in execution order."""

    computations: dict[str, list[Instruction]]
    entry: str
    devices: int


def parse(text: str) -> Program:
    """Parse the output of `compiled.as_text()`."""
    found = _COMPUTATION.findall(text)
    entries = [name for is_entry, name, _ in found if is_entry]
    if not entries:
        raise ValueError("Expected the HLO of a compiled program, but found no ENTRY computation.")
    devices = math.prod(map(int, re.findall(r"(?:num_partitions|replica_count)=(\d+)", text)))
    return Program({name: _instructions(body) for _, name, body in found}, entries[0], devices)


def _instructions(body: str) -> list[Instruction]:
    by_name: dict[str, Instruction] = {}
    for name, result, opcode, rest in _INSTRUCTION.findall(body):
        arguments, _, attributes = rest.partition(")")
        arrays = [
            ArrayType(dtype, int(bits or 8), tuple(int(n) for n in shape.split(",") if n))
            for dtype, bits, shape in _ARRAY.findall(result)
        ]
        operands = [by_name[operand] for operand in _NAME.findall(arguments)]
        by_name[name] = Instruction(
            name, arrays, opcode, operands, attributes, _HOST_SPACE in result
        )
    return list(by_name.values())
