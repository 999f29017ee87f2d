"""Device speeds: the planner's hardware profiles, and the peak rates that MFU is a share of."""

import dataclasses
import re
import warnings
from dataclasses import dataclass

from jaxmoe.errors import UsageError, check_count, check_positive, either
from jaxmoe.utils.cards import CARDS, Card, find_card, match_card, words_of
from jaxmoe.utils.units import parse_bytes, parse_memory

_GB, _TERA = 10**9, 1e12

# Each kernel's rate on an H100, in FLOPs or bytes per second, for `make roofline` and the planner.
# None was measured: replace them with the rates that `make gpu-check` prints.
H100_RATES = {
    # Assumed: about 70% of the data sheet's rates, and 80% of its bandwidths.
    "dense": 680e12,
    "fp32": 45e12,
    "memory": 2.8e12,
    "link": 350e9,
    # Estimated from the kernels' machine code, to about 20%.
    "experts up": 590e12,
    "experts down": 495e12,
    "experts activation": 320e12,
    "experts input": 565e12,
    "experts weights": 600e12,
    # Attention counts only useful FLOPs, as `make gpu-check` does. The machine code supports 400
    # and 320 TFLOP/s, but masked scores take 3% of both, and recomputed ones a fifth of the second.
    "triton forward": 388e12,
    "triton backward": 248e12,
    # Timings that Tokamax 0.0.18 ships, for causal rows of 4,096 and heads of 128. Those of 0.0.12
    # give its backward pass only 144 TFLOP/s.
    "tokamax forward": 567e12,
    "tokamax backward": 319e12,
}
# Assumed: a collective runs on 24 of the 132 SMs, one for each of NCCL's channels.
NCCL_SHARE = 24 / 132
# `jaxmoe train` lets XLA pin this share of a host, in whole GiB. The process needs some too.
_PINNED_SHARE, _HOST_RESERVE = 0.8, 6 * _GB


@dataclass(frozen=True)
class Hardware:
    """The memory and speeds of one device. Bandwidths are bytes per second in one direction.

    Attributes:
        name: The name that the plan prints.
        memory: The device's memory, in bytes.
        flops: The peak dense matmul rate in half precision.
        fp32_flops: The same in full float32. TF32 has half of `flops`, if that is more.
        memory_bandwidth: The bandwidth to the device's own memory.
        link: The bandwidth to the other devices of its host.
        network: The device's share of the bandwidth to other hosts.
        devices_per_host: The number of devices that share the fast link.
        offload: The bandwidth to the host's memory.
        efficiency: The share of each peak rate and bandwidth that a step reaches.
        latency: The fixed cost of a collective, in seconds.
        host_memory: The host's memory, in bytes. None means enough for anything that is offloaded.

    Examples:
        >>> import dataclasses
        >>> from jaxmoe.experiments.plan import PROFILES
        >>> slower = dataclasses.replace(PROFILES["h100"], network=25e9)
        >>> slower.link / slower.network
        18.0
    """

    name: str
    memory: int
    flops: float
    fp32_flops: float
    memory_bandwidth: float
    link: float
    network: float
    devices_per_host: int = 8
    offload: float = 25 * _GB
    efficiency: float = 0.6
    latency: float = 2e-5
    host_memory: int | None = None

    def __post_init__(self) -> None:
        for name in _NUMBERS:
            if (value := getattr(self, name)) is not None or name != "host_memory":
                (check_count if name in _INTEGERS else check_positive)(name, value)
        if self.efficiency > 1:
            raise UsageError(f"efficiency is a share of at most 1, not {self.efficiency}.")

    @property
    def lacks_bf16(self) -> bool:
        return find_card(self.name).lacks_bf16

    def host_holds(self, size: float, devices: int) -> bool:
        """Tell whether a host has room for the `size` bytes that each of `devices` offloads."""
        if self.host_memory is None or not size:
            return True
        return self.host_needs(size, devices) <= self.host_memory

    def host_needs(self, size: float, devices: int) -> float:
        """Return the least memory of a host on which each of `devices` offloads `size` bytes."""
        pinned = size * min(devices, self.devices_per_host)
        return max((pinned + 2**30) / _PINNED_SHARE, pinned + _HOST_RESERVE)

    def peak(self, products: str) -> float:
        """Return the peak matmul rate in a precision, or in "tf32"."""
        if products != "fp16" and self.lacks_bf16:
            return self.fp32_flops
        rates = {"fp32": self.fp32_flops, "tf32": max(self.fp32_flops, self.flops / 2)}
        return rates.get(products, self.flops)


_NUMBERS = [field.name for field in dataclasses.fields(Hardware) if field.name != "name"]
_INTEGERS = ("memory", "devices_per_host", "host_memory")
_BANDWIDTHS = ("memory_bandwidth", "link", "network", "offload")


def _profile(name: str, card: Card) -> Hardware:
    memory_bandwidth, link, network = (rate * _GB for rate in card.bandwidths)
    flops, fp32_flops = card.tflops * _TERA, card.fp32_tflops * _TERA
    rates = flops, fp32_flops, memory_bandwidth, link, network
    return Hardware(_key(name), card.memory, *rates, offload=card.host * _GB)


def _key(name: str) -> str:
    return name.lower().replace(" ", "-")


PROFILES = {_key(name): _profile(name, card) for name, card in CARDS.items() if card.bandwidths}
PROFILES["cpu"] = Hardware(
    "cpu", _GB, 2e10, 2e10, 5 * _GB, _GB, _GB, devices_per_host=64, latency=2e-4
)


def peak_flops(device_kind: str, products: str) -> float | None:
    """Return a device's peak matmul rate in a precision or "tf32", or None if it is not known."""
    card = find_card(device_kind)
    products = "fp32" if card.lacks_bf16 and products != "fp16" else products
    tflops = {"fp32": card.fp32_tflops, "tf32": card.tflops / 2}.get(products, card.tflops)
    return tflops * _TERA or None


def hardware_of(device_kind: str) -> Hardware:
    """Return the profile of a JAX `device_kind`. Other cards count as an A100 without NVLink."""
    card = find_card(device_kind)
    if card.bandwidths:
        return _profile(next(name for name in CARDS if CARDS[name] is card), card)
    return PROFILES["cpu" if device_kind == "cpu" else "a100-pcie"]


def parse_hardware(text: str) -> Hardware:
    """Parse a card's name and any overrides, such as `h100,network=25GB,efficiency=0.5`."""
    name, *changes = (part.strip() for part in text.split(","))
    profile = _named_profile(name)
    values: dict = {}
    for change in changes:
        key, _, value = (part.strip() for part in change.partition("="))
        if (key := key.lower()) not in _NUMBERS:
            raise UsageError(f"The hardware has no {key!r}. Set {either(_NUMBERS)}.")
        if key in _BANDWIDTHS:
            _check_not_bits(key, value)
        try:
            number = float(value)
        except ValueError:
            number = float(parse_bytes(value.lower().removesuffix("/s")))
        if key in ("memory", "host_memory") and 0 < number < 1e6:
            parse_memory(value, key)  # refuses a size without its unit
        values[key] = int(number) if key in _INTEGERS and number.is_integer() else number
    return dataclasses.replace(profile, **values)


def _named_profile(text: str) -> Hardware:
    """Find the profile for a name such as `4090`, `rtx4060ti 8GB` or `NVIDIA RTX A6000`."""
    words = words_of(text)
    name, is_variant = match_card(words)
    if is_variant or not (profile := PROFILES.get(_key(name or text))):
        raise UsageError(
            f"There is no profile for the hardware {text!r:.60}. Name the nearest, and give your "
            f"card's size with --memory: {either([repr(name) for name in PROFILES])}."
        )
    # Some cards come in several sizes. CUDA reports about 97% of the one on the box, in GiB.
    for size in (int(word[:-2]) for word in words if re.fullmatch(r"\d{1,4}GB", word)):
        if not 0.9 < (memory := int(0.97 * size * 2**30)) / profile.memory < 1.1:
            return dataclasses.replace(profile, memory=memory)
    return profile


def _check_not_bits(key: str, value: str) -> None:
    """Refuse a bandwidth in bits, as networks are sold: it would be read eight times too fast."""
    advice = "Give bandwidths in bytes, with a capital B: 400Gb/s is 50GB."
    if bits := re.fullmatch(r"([\d.\s]+(?i:[kmgtp]i?)?(?:b|(?i:bits?)))(?i:/s|ps)?", value):
        raise UsageError(f"{bits[1]} is in bits. {advice}")
    if key == "network" and value.lower().removesuffix("/s").endswith(tuple("kmgtp")):
        warnings.warn(f"network={value} is read as bytes per second. {advice}", stacklevel=3)
