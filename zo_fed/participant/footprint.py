"""How many replicas of a run fit into this machine, judged by the model's config alone."""

from contextlib import suppress

import torch

from zo_fed.config.local import Local
from zo_fed.config.spec import Spec
from zo_fed.engine.hardware import PROCESS_BYTES, Hardware, choose_hardware, cores, memory_of
from zo_fed.engine.memory import free_on_host
from zo_fed.engine.storage import linear_matrices, weight_bytes
from zo_fed.errors import RunError
from zo_fed.models import trainable
from zo_fed.models.kinds import Head, kind_of
from zo_fed.models.loading import load_outline
from zo_fed.tasks.custom import task_of
from zo_fed.tasks.task import ModuleTask

# Every replica applies every entry, so more than these or the cores only slow a run.
_FEW = 8
# Of a process that uses CUDA, whose libraries are large.
_HOST_BYTES_WITH_CUDA = 3 * PROCESS_BYTES


def replica_devices(spec: Spec, local: Local, wanted: int) -> list[str]:
    """A device for each replica that fits, up to that many. There is always one."""
    hardware = choose_hardware(spec.model_dtype, local, sharing=spec.num_sample_clients)
    size: float = hardware.overhead
    with suppress(RunError):  # the replica itself will say what is wrong
        size += _replica_bytes(spec, hardware)
    wanted = min(wanted, max(_FEW, cores()) + 1)
    if hardware.device.type != "cuda":
        fitting = min(free_on_host(), *hardware.memory.values()) // size
        return [local.device] * max(1, min(wanted, int(fitting)))
    wanted = min(wanted, free_on_host() // _HOST_BYTES_WITH_CUDA)
    if len(hardware.memory) > 1:
        return [local.device] * max(1, min(wanted, int(sum(hardware.memory.values()) // size)))
    gpus = [hardware.device]
    if ":" not in local.device:
        gpus = [torch.device("cuda", gpu) for gpu in range(torch.cuda.device_count())]
    room = {str(gpu): memory_of(gpu, local) // size for gpu in gpus}
    in_turn = [gpu for turn in range(wanted) for gpu in room if turn < room[gpu]]
    return in_turn[:wanted] or [str(max(gpus, key=lambda gpu: memory_of(gpu, local)))]


def _replica_bytes(spec: Spec, hardware: Hardware) -> float:
    method = spec.new_method()
    # For each trained parameter: the rule's state, a scratch copy, and a twin with its gradient.
    extra = (
        method.rule().state_bytes + 4 * (spec.local_update_steps > 1) + 8 * method.backpropagates
    )
    if isinstance(task := task_of(spec), ModuleTask):
        return (4 + extra) * sum(parameter.numel() for parameter in task.model().parameters())
    outline = load_outline(spec.large_model, hardware, Head(spec.model_kind))
    parameters, linear = dict(outline.named_parameters()), linear_matrices(outline)
    trained = {}  # adapters are too small to count
    if not (spec.lora or spec.prefix_tokens):
        kind = kind_of(outline.config, spec.model_kind)
        trained = trainable.of_pretrained(outline, spec, kind, method.family().tensors)
    exact = weight_bytes(
        parameters, linear, parameters if method.backpropagates else trained, hardware.storage
    )
    if not hardware.fits(exact):
        return weight_bytes(parameters, linear, (), hardware.storage)
    if hardware.int8_nudges and method.family().tensors == "upper-outputs":
        exact += sum(parameters[name].numel() for name in linear) / 2  # the probed blocks in int8
    return exact + (extra + hardware.int8) * sum(tensor.numel() for tensor in trained.values())
