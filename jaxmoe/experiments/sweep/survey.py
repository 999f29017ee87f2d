"""What a sweep must know before its first point, and only a process that has started JAX can."""

import contextlib
import warnings
from typing import Any, NamedTuple

import jax

from jaxmoe.errors import UsageError
from jaxmoe.experiments.command import mesh_name
from jaxmoe.experiments.sweep.measure import Bench, mesh_of
from jaxmoe.experiments.sweep.results import key_of
from jaxmoe.experiments.sweep.subjects import Inputs, digest_of
from jaxmoe.experiments.workload import moe_layers, valid_meshes
from jaxmoe.mesh import MeshShape

SIMULATED = "simulated CPU devices"


class Survey(NamedTuple):
    """`fingerprint` and `inputs` must stay the same for a sweep to resume."""

    hardware: str
    meshes: list[str]
    fingerprint: str
    inputs: Inputs = Inputs({}, [])


def survey(bench: Bench, axes: dict[str, list[Any]]) -> Survey:
    subject, devices = bench.subject, bench.devices()
    workload, _ = subject.workload({}, plain=True)
    models, variants = [workload.blueprint().model], []
    # Other settings may change the experts, and with them what is valid.
    keys = axes.keys() - subject.defaults().keys() - {"routing", "mesh"}
    for settings in [{key: value} for key in sorted(keys) for value in axes[key]]:
        with contextlib.suppress(UsageError):  # the point's row will give the reason
            models.append(subject.workload(settings, plain=False)[0].blueprint().model)
            variants.append(settings)
    if wanted := axes.get("mesh"):
        meshes = [MeshShape.of(mesh_of(str(text), devices)) for text in wanted]
    else:
        valid = {mesh for model in models for mesh in valid_meshes(model, len(devices))}
        meshes = [MeshShape(*sizes) for sizes in sorted(valid, reverse=True)]
    for key, default in (("routing", "real"), ("transport", "auto")):
        if set(axes[key]) != {default} and not any(map(moe_layers, models)):
            warnings.warn(f"{key} changes nothing, as the model has no experts.", stacklevel=2)

    hardware = f"{len(devices)} x {devices[0].device_kind}"
    if devices[0].platform == "cpu":
        hardware = f"{len(devices)} {SIMULATED}, whose times are no guide to accelerators"
    # Stored sweeps hold this fingerprint, so whatever else is to be compared goes into `inputs`.
    shapes = [(x.shape, str(x.dtype)) for x in jax.tree.leaves(models[0])]
    batch = list(map(digest_of, jax.tree.leaves(workload.batch)))
    fingerprint = key_of([hardware, subject.describe(), shapes, batch])
    return Survey(hardware, list(map(mesh_name, meshes)), fingerprint, subject.inputs(variants))
