"""Slopes as messages and entries hold them: as float32, or compressed."""

import numpy as np

from zo_fed.config.options import Spec
from zo_fed.protocol import Step
from zo_fed.zo import compression
from zo_fed.zo.addresses import Keys, direction_keys
from zo_fed.zo.estimators import Array


def as_step(slopes: Array, spec: Spec, *address: int | str) -> Step:
    if not (bits := bits_of(spec)):
        return Step(slopes=slopes.tolist())
    if spec.compression == "sign":
        codes, scale = compression.signs(slopes, spec.seed, "signs", *address)
    else:
        codes, scale = compression.quantize(slopes, bits, spec.seed, "rounding", *address)
    return Step(codes=compression.pack(codes, bits), scale=scale, count=len(codes))


def slopes_of(step: Step, spec: Spec) -> Array:
    if not step.count:
        return np.array(step.slopes, np.float64)
    bits = bits_of(spec)
    return compression.expand(compression.unpack(step.codes, step.count, bits), step.scale, bits)


def size_of(step: Step, bits: int) -> int:
    """Its number of slopes, or -1 if it is not in the form for that many bits."""
    whole = len(step.codes) == -(-step.count * bits // 8)
    return (
        -1 if not whole or (step.slopes if bits else step.count) else step.count or len(step.slopes)
    )


def bits_of(spec: Spec) -> int:
    return 0 if spec.compression == "none" else spec.compression_bits or 0


def terms_of(step: Step, spec: Spec, round: int, index: int) -> tuple[Keys, Array]:
    """An entry's step as directions and slopes, whose products' mean is the gradient estimate."""
    groups = [
        (round, slopes_of(step, spec)),
        *((late.round, slopes_of(late, spec)) for late in step.late),
    ]
    total = sum(len(slopes) for _, slopes in groups)
    keys = [direction_keys(spec.seed, own, index, len(slopes)) for own, slopes in groups]
    scaled = [slopes * (total / max(1, len(slopes))) for _, slopes in groups]
    return np.concatenate(keys), np.concatenate(scaled)
