"""The host memory that loading takes beyond the model's own arrays. It needs Linux's /proc.

python -m benchmarks.load_memory MODEL [--mesh 2x2] [--dtype bf16] [--packed] [--quantize nf4]
                                     [--export FOLDER]
"""

import math
import re
import time
from pathlib import Path

import jax
import typer

from jaxmoe.distributed.devices import choose_mesh, find_devices, request_devices
from jaxmoe.models import from_hf, to_hf
from jaxmoe.models.hf.source import open_checkpoint
from jaxmoe.models.storage import plain_shapes
from jaxmoe.utils.dtypes import DTYPES
from jaxmoe.utils.units import format_bytes


def resident(field: str) -> int:
    """Return this process's resident bytes for "VmRSS", or their peak for "VmHWM"."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def main(
    model: str,
    mesh: str | None = None,
    dtype: str = "bf16",
    packed: bool = False,
    quantize: str | None = None,
    export: Path | None = None,
) -> None:
    """Load MODEL once. Simulated devices keep their arrays on the host, so those are subtracted."""
    request_devices(None, mesh or "1x1")
    devices = find_devices()
    grid = choose_mesh(mesh, devices, ()) if mesh else None
    files = {tensor.file for tensor in open_checkpoint(model)[1].values()}
    before, start = resident("VmRSS"), time.process_time()
    loaded = jax.block_until_ready(
        from_hf(model, grid, dtype=dtype, packed=packed, quantize=quantize)
    )
    peak, seconds = resident("VmHWM") - before, time.process_time() - start

    own = sum(s.data.nbytes for x in jax.tree.leaves(loaded) for s in x.addressable_shards)
    beyond = peak - own * (devices[0].platform == "cpu")
    shapes, last = plain_shapes(loaded), loaded.config.num_layers - 1
    values = sum(math.prod(shape) for key, shape in shapes.items() if key.layer == last)
    layer = values * DTYPES[dtype].itemsize
    print(
        f"{format_bytes(sum(file.stat().st_size for file in files))} in {len(files)} files, "
        f"loaded as {format_bytes(own)} in {seconds:.0f} CPU-seconds.\n"
        f"Peak beyond the model's arrays: {format_bytes(beyond)}, or {beyond / layer:.1f} layers "
        f"of {format_bytes(layer)} in {dtype}."
    )
    if export:
        to_hf(loaded, export, dtype=dtype)
        print(f"Peak with the export, arrays included: {format_bytes(resident('VmHWM') - before)}.")


if __name__ == "__main__":
    typer.run(main)
