"""What the emulator reports. Each message names the kernel and the line of its Python source."""


class EmulatorError(RuntimeError):
    """The base of the four below."""


class Fault(EmulatorError):
    """A card would trap or do something undefined: a stray or misaligned address, or a misused barrier."""


class Hazard(EmulatorError):
    """The result depends on timing: a race, or data used before its wait."""


class Deadlock(EmulatorError):
    """The kernel would never end."""


class Unsupported(EmulatorError):
    """The emulator does not know something that the kernel does. This says nothing about the kernel."""
