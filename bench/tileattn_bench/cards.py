"""Cards by name: the capacity that the driver reports, the datasheet's two roofs, and what to emulate."""

import re
from typing import NamedTuple

from tileattn_bench.units import BINARY, UnitError


class Card(NamedTuple):
    name: str
    capacity: int  # bytes
    bandwidth: float  # bytes a second
    tflops: float | None = None  # dense 16-bit products accumulated in fp32
    arch: int | None = None  # compute capability: 90 is sm_90
    sm_count: int | None = None


MIB = BINARY["MiB"]
CARDS = {
    card.name: card
    for card in (
        Card("A100", 81_920 * MIB, 2039e9, 312, 80, 108),  # 80 GB, SXM
        Card("H100", 81_559 * MIB, 3350e9, 989, 90, 132),  # SXM
        Card("H200", 143_771 * MIB, 4800e9, 989, 90, 132),  # SXM
        Card("B200", 183_359 * MIB, 7700e9, 2250, 100, 148),  # HGX
        Card("L40S", 46_068 * MIB, 864e9, 362, 89, 142),  # ECC on
        Card("RTX 4090", 24_564 * MIB, 1008e9, 165, 89, 128),
    )
}
DEFAULT_CARD = CARDS["H100"]


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[\s_-]", "", name.lower())


def find_card(name: str) -> Card:
    """Case, spaces and the maker's name do not matter. Serves as an argparse type."""
    for card in CARDS.values():
        if _key(card.name) == _key(name):
            return card
    raise UnitError(f"unknown GPU {name!r}; known: {', '.join(CARDS)}")
