"""Reads machine code: the loops that hold matrix instructions, and what is in them."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@\S+)?\s*([A-Z][\w.]*)\s*(.*?)\s*;")
_LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}


class Instruction(NamedTuple):
    opcode: str  # with its modifiers, as in LDGSTS.E.BYPASS.128
    jumps_to: int | None = None
    falls_through: bool = True

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def is_matrix(self) -> bool:
        return self.name.endswith("MMA")  # not HFMA2.MMA, which is a plain multiply-add


def parse(listing: str) -> list[Instruction]:
    """`listing` is what `nvdisasm -c` prints."""
    labels: dict[str, int] = {}
    found: list[tuple[str, ...]] = []
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(found)
        elif match := _INSTRUCTION.match(line):
            found.append(match.groups())
    code = []
    for predicate, opcode, operands in found:
        if opcode.startswith("BRA"):
            condition, _, target = operands.partition("`")
            code.append(Instruction(opcode, labels[target.split()[0].strip("()")], bool(predicate or condition)))
        else:
            code.append(Instruction(opcode, None, bool(predicate) or not opcode.startswith(("EXIT", "RET"))))
    return code


def matrix_loops(code: list[Instruction]) -> list[list[Instruction]]:
    """The innermost loops that hold a matrix instruction, in order."""
    loops = [body for body in _loops(code) if any(code[at].is_matrix for at in body)]
    innermost = [sorted(body) for body in loops if not any(other < body for other in loops)]
    return [[code[at] for at in body] for body in sorted(innermost)]


def _loops(code: list[Instruction]) -> Iterable[set[int]]:
    """A backward jump alone is no loop: ptxas puts barrier waits after the kernel's end, and they jump back in."""
    sources: list[list[int]] = [[] for _ in range(len(code) + 1)]
    for at, instruction in enumerate(code):
        if instruction.falls_through:
            sources[at + 1].append(at)
        if instruction.jumps_to is not None:
            sources[instruction.jumps_to].append(at)
    for head, entries in enumerate(sources):
        body: set[int] = set()
        for tail in (at for at in entries if at >= head):
            reached, pending = {head}, [tail]
            while pending:
                if (at := pending.pop()) not in reached:
                    reached.add(at)
                    pending += sources[at]
            if head == 0 or 0 not in reached:  # every way to the tail passes through the head
                body |= {at for at in reached if head <= at <= tail}
        if body:
            yield body


def opcodes(code: list[Instruction]) -> dict[str, int]:
    return _histogram(instruction.name for instruction in code)


def matrix_instructions(code: list[Instruction]) -> dict[str, int]:
    """By name and tile shape, as in HGMMA.64x128x16."""
    return _histogram(re.sub(r"\.[A-Z].*", "", each.opcode) for each in code if each.is_matrix)


def global_loads(code: list[Instruction]) -> dict[str, int]:
    """By name and, but for TMA, the bytes that a thread loads, as in LDGSTS.16B."""

    def kind(load: Instruction) -> str:
        size = next((_LOAD_BYTES[word] for word in load.opcode.split(".") if word in _LOAD_BYTES), 4)
        return load.name if load.name == "UTMALDG" else f"{load.name}.{size}B"

    return _histogram(kind(each) for each in code if each.name in ("LDG", "LDGSTS", "UTMALDG"))


def spills(code: list[Instruction]) -> int:
    """Loads and stores of local memory, which Triton kernels use for nothing else."""
    return sum(instruction.name in ("LDL", "STL") for instruction in code)


def _histogram(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())
