"""The table of NVIDIA cards, for the planner, for MFU and for the choice of kernels."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    """A card's round nominal figures. None was measured, and 0 means that one is not listed."""

    capability: float = 0  # needed only to compile or plan for an absent card
    tflops: float = 0  # dense, in half precision with float32 sums; TF32 has half of it
    fp32_tflops: float = 0
    memory: int = 0  # the bytes that CUDA reports, rounded down: "80 GB" is nearly 80 GiB
    bandwidths: tuple[int, ...] = ()  # GB/s to memory, to another card and over the network
    host: int = 25  # GB/s to the host's memory

    @property
    def lacks_bf16(self) -> bool:
        """Tell whether the card is older than Ampere, and so has neither bf16 nor TF32."""
        return 0 < self.capability < 8


def _pcie(
    capability: float, tflops: float, fp32: float, gigabytes: float, bandwidth: int, bus: int = 32
) -> Card:
    """Describe a card without NVLink. Bytes for another card cross the bus twice."""
    return Card(capability, tflops, fp32, round(gigabytes * 1e9), (bandwidth, bus // 2, 12), bus)


CARDS = {
    # The planner has a profile for each card with bandwidths. These are the SXM cards.
    "A100": Card(8.0, 312, 19.5, 84_900_000_000, (2000, 300, 25)),
    "A100 40GB": Card(8.0, 312, 19.5, 42_200_000_000, (1555, 300, 25)),
    "H100": Card(9.0, 990, 67, 84_900_000_000, (3350, 450, 50)),
    "H200": Card(9.0, 990, 67, 150_000_000_000, (4800, 450, 50)),
    "B200": Card(10.0, 2250, 75, 191_000_000_000, (7700, 900, 50)),
    # In a server's or a workstation's slots. Error correction takes 1/16 of a server card's memory.
    "A100 PCIE": _pcie(8.0, 312, 19.5, 84.9, 1935),
    "A100 PCIE 40GB": _pcie(8.0, 312, 19.5, 42.2, 1555),
    "H100 PCIE": _pcie(9.0, 756, 51.2, 84.9, 2000, bus=64),
    "T4": _pcie(7.5, 65, 8.1, 15.6, 320, bus=16),
    "A10": _pcie(8.6, 125, 31.2, 23.5, 600),
    "A10G": _pcie(8.6, 70, 35, 23.5, 600),
    "A40": _pcie(8.6, 150, 37.4, 47.6, 696),
    "L4": _pcie(8.9, 121, 30.3, 23.5, 300),
    "L40": _pcie(8.9, 181, 90.5, 47.6, 864),
    "L40S": _pcie(8.9, 362, 91.6, 47.6, 864),
    "RTX A4000": _pcie(8.6, 77, 19.2, 16.7, 448),
    "RTX A5000": _pcie(8.6, 111, 27.8, 25.2, 768),
    "RTX A6000": _pcie(8.6, 155, 38.7, 50.8, 768),
    "RTX 6000 ADA": _pcie(8.9, 364, 91.1, 50.8, 960),
    "RTX PRO 6000": _pcie(12.0, 504, 126, 101.9, 1792, bus=64),
    # GeForce cards sum in float32 at half of their advertised rate, which is twice their fp32 rate.
    "RTX 3060": _pcie(8.6, 25, 12.7, 12.4, 360),
    "RTX 3070": _pcie(8.6, 41, 20.3, 8.2, 448),
    "RTX 3080": _pcie(8.6, 61, 30.6, 12.4, 912),
    "RTX 3080 TI": _pcie(8.6, 68, 34.1, 12.4, 912),
    "RTX 3090": _pcie(8.6, 71, 35.6, 25.2, 936),
    "RTX 3090 TI": _pcie(8.6, 80, 40, 25.2, 1008),
    "RTX 4060": _pcie(8.9, 30, 15.1, 8.1, 272, bus=16),
    "RTX 4060 TI": _pcie(8.9, 44, 22.1, 16.7, 288, bus=16),
    "RTX 4070": _pcie(8.9, 58, 29.1, 12.4, 504),
    "RTX 4070 SUPER": _pcie(8.9, 71, 35.5, 12.4, 504),
    "RTX 4070 TI": _pcie(8.9, 80, 40.1, 12.4, 504),
    "RTX 4070 TI SUPER": _pcie(8.9, 88, 44.1, 16.7, 672),
    "RTX 4080": _pcie(8.9, 97, 48.7, 16.7, 717),
    "RTX 4080 SUPER": _pcie(8.9, 104, 52.2, 16.7, 736),
    "RTX 4090": _pcie(8.9, 165, 82.6, 25.2, 1008),
    "RTX 5060": _pcie(12.0, 38, 19.2, 8.0, 448),
    "RTX 5060 TI": _pcie(12.0, 47, 23.7, 16.6, 448),
    "RTX 5070": _pcie(12.0, 62, 30.8, 12.3, 672, bus=64),
    "RTX 5070 TI": _pcie(12.0, 88, 43.9, 16.6, 896, bus=64),
    "RTX 5080": _pcie(12.0, 113, 56.3, 16.6, 960, bus=64),
    "RTX 5090": _pcie(12.0, 210, 104.8, 33.6, 1792, bus=64),
    "GB200": Card(10.0, 2500),
    "GB300": Card(10.0),
    "B300": Card(10.0),
    "H100 NVL": Card(9.0, 835),
    "H200 NVL": Card(9.0, 835),
    "H20": Card(9.0, 148),
    "L20": Card(8.9),
    "A30": Card(8.0, 165),
}
_SAME_CHIP = {"A800": "A100", "H800": "H100", "GH200": "H200"}
_OTHER_SPEED = {"MIG", "LAPTOP", "MOBILE", "MAX", "TI", "SUPER", "D"}  # a partition or a variant


def find_card(device_kind: str) -> Card:
    """Look up a JAX `device_kind`. An unknown card has no figures, and a variant has no speeds."""
    name, is_variant = match_card({_SAME_CHIP.get(w, w) for w in words_of(device_kind)})
    card = CARDS.get(name, Card())
    return Card(card.capability) if is_variant else card


def match_card(words: set[str]) -> tuple[str, bool]:
    """Return the key of `CARDS` that the words name, or "", and whether they name a variant."""
    name = max((name for name in CARDS if {*name.split()} <= words | {"RTX"}), key=len, default="")
    return name, bool(_OTHER_SPEED & words - {*name.split()})


def words_of(name: str) -> set[str]:
    """Split a card's name as a driver or a person writes it, such as `rtx4060ti 16 GB`."""
    spaced = re.sub(r"RTX|PRO|(?<=\d)TI|SUPER|ADA|(?<=\d)D\b", r" \g<0> ", name.upper())
    return set(re.findall(r"[A-Z0-9]+", re.sub(r"(?<=\d) GB\b", "GB", spaced)))
