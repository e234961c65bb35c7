"""tl.device_print."""

import ctypes
import re
import struct

CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(h*|l*)([a-zA-Z%])")


def device_print(template: bytes, arguments: int) -> None:
    """CUDA's vprintf: the values lie at the address `arguments`, each aligned to its own size."""
    offset = 0

    def convert(match: re.Match[str]) -> str:
        nonlocal offset
        flags, length, kind = match.groups()
        if kind == "%":
            return "%"
        code = "d" if kind in "eEfFgG" else "Q" if kind in "ps" or "l" in length else "I"
        size = struct.calcsize(code)
        offset += -offset % size + size
        (value,) = struct.unpack(
            code.lower() if kind in "di" else code, ctypes.string_at(arguments + offset - size, size)
        )
        if kind == "s":
            return ctypes.string_at(value).decode()
        return hex(value) if kind == "p" else f"%{flags}{kind}" % value

    print(CONVERSION.sub(convert, template.decode()), end="")
