"""Load a base model without running its code."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from transformers import (
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.initialization import no_init_weights
from transformers.modeling_utils import load_state_dict
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME, find_adapter_config_file

from zo_fed.config.section import suggestion
from zo_fed.engine.hardware import CPU, Hardware
from zo_fed.engine.memory import capacity
from zo_fed.engine.storage import linear_matrices, weight_bytes
from zo_fed.errors import InputError, RunError, first_line
from zo_fed.models.kinds import Head, auto_class, fit_head, head_parameters, kind_of
from zo_fed.models.lora import attach_adapter, has_adapter
from zo_fed.models.options import MODELS

# Without this, Transformers asks a web service to convert a checkpoint, and hands it the token.
NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_MOST_BLOCKS = 512
_AS_SAVED = Head()
# The HTTP statuses below 500 that mean "try later": a timeout, and too many requests.
_TRY_LATER = (408, 429)


def load_model(
    name: str, hardware: Hardware | None = None, head: Head = _AS_SAVED
) -> PreTrainedModel:
    """On the CPU, in float32. For some `hardware`, its parameters are left as the checkpoint has
    them, mapped from its files, and `Weights` takes them from there."""
    os.environ[NO_CONVERSION] = "1"
    outline, base = load_outline(name, hardware, head), adapters_base(name)
    with _loading(source := base or name, "model.safetensors"):
        dtype = "auto" if hardware and not base else torch.float32
        model = _from_pretrained(source, outline, dtype, head)
        # An attached adapter has a precision of its own, too.
        if model.dtype != torch.float32 and (has_adapter(model) or len(_precisions(name)) > 1):
            model = _from_pretrained(source, outline, torch.float32, head)
    if base:
        with _loading(name, ADAPTER_CONFIG_NAME):
            attach_adapter(model, name)
    # In float32, whatever the parameters are in. Those that no file holds were computed in theirs.
    stored, computed = model.state_dict(), dict(outline.named_buffers())
    for key, buffer in list(model.named_buffers()):
        if buffer.is_floating_point() and buffer.dtype != torch.float32:
            buffer = buffer.float() if key in stored else computed[key]
        owner, _, own = key.rpartition(".")
        setattr(model.get_submodule(owner), own, buffer.to(hardware.device if hardware else CPU))
    model.config.dtype, model.config.architectures = torch.float32, [type(model).__name__]
    return model.requires_grad_(False)


def load_outline(
    name: str, hardware: Hardware | None = None, head: Head = _AS_SAVED
) -> PreTrainedModel:
    """The model without its weights. One that cannot fit is refused before they are downloaded."""
    if Path(name, "ledger.sqlite").is_file():
        raise InputError(f"--large-model: {name} is a run folder; give this process its export")
    base = adapters_base(name)
    with _loading(base or name, "model.safetensors"):
        config = AutoConfig.from_pretrained(base or name, trust_remote_code=False)
        if base and _adapter_config(name).get("task_type") == "SEQ_CLS":
            config.architectures = ["ForSequenceClassification"]
        if getattr(config, "quantization_config", None):
            raise InputError(
                f"--large-model: {name} has a quantization_config, which is not supported; use "
                "its original with --model-dtype=int8 or nf4"
            )
        if (getattr(config.get_text_config(), "num_hidden_layers", 0) or 0) > _MOST_BLOCKS:
            raise InputError(f"--large-model: {name} has over {_MOST_BLOCKS} blocks")
        with torch.device("meta"):
            outline = _from_config(config, head)
        _check_fits(name, outline, hardware or Hardware(memory={CPU: capacity(CPU)}))
        with init_empty_weights(include_buffers=False), no_init_weights():
            outline = _from_config(config, head)
        outline.tie_weights()
    return outline


def adapters_base(name: str) -> str | None:
    """The model that an adapter is for, if this is an adapter without whole weights."""
    with _loading(name, "config.json"):
        if not (config := _adapter_config(name)):
            return None
        if cached_file(name, "config.json", _raise_exceptions_for_missing_entries=False):
            return None
        if "num_virtual_tokens" in config:
            raise InputError(
                f"--large-model: {name} is a prefix adapter, "
                "which cannot be merged into a base model"
            )
        return str(config["base_model_name_or_path"])


def _adapter_config(name: str) -> dict[str, Any]:
    file = find_adapter_config_file(name)
    return dict(json.loads(Path(file).read_bytes())) if file else {}


def _from_config(config: PreTrainedConfig, head: Head) -> PreTrainedModel:
    kind = auto_class(kind_of(config, head.kind))
    model: PreTrainedModel = kind.from_config(copy.deepcopy(config), dtype=torch.float32)
    return model


def _from_pretrained(
    name: str, outline: PreTrainedModel, dtype: Any, head: Head
) -> PreTrainedModel:
    config = copy.deepcopy(outline.config)
    config.dtype = None  # so that "auto" asks the files, which a config may contradict
    loaded: Any = type(outline).from_pretrained(
        name,
        config=config,
        dtype=dtype,
        weights_only=True,  # for .bin files, which could otherwise run code
        # Its other ways take all experts' matrices at once, and a probe would copy them.
        experts_implementation="eager",
        output_loading_info=True,
    )
    model: PreTrainedModel = loaded[0]
    missing, may_lack = set(loaded[1]["missing_keys"]), set()
    if classifies := type(model).__name__.endswith("Classification"):
        may_lack = head_parameters(model)
    if lacking := sorted(missing - may_lack):
        raise InputError(f"--large-model: {name} has no weights for {lacking[0]}")
    if classifies and head.labels:
        fit_head(model, head, missing)
    return model


def _precisions(name: str) -> set[torch.dtype]:
    """With several, Transformers rounds all tensors to the first's."""
    folder = Path(str(cached_file(name, "config.json", local_files_only=True))).parent
    files = [*folder.glob("*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
    tensors = (load_state_dict(str(file), map_location="meta").values() for file in files)
    return {tensor.dtype for each in tensors for tensor in each if tensor.is_floating_point()}


def load_image_processor(name: str) -> Any:
    name = _source_of(name, "preprocessor_config.json")
    with _loading(name, "preprocessor_config.json"):
        # Pillow's, so that it is the same with and without torchvision.
        return AutoImageProcessor.from_pretrained(name, trust_remote_code=False, backend="pil")


def _source_of(name: str, file: str) -> str:
    """An adapter need not have its model's other files."""
    if base := adapters_base(name):
        with _loading(name, file):
            return (
                name
                if cached_file(name, file, _raise_exceptions_for_missing_entries=False)
                else base
            )
    return name


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    name = _source_of(name, "tokenizer_config.json")
    with _loading(name, "tokenizer.json"):
        tokenizer: PreTrainedTokenizerBase
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, Transformers builds a tokenizer that has special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        _check_hub(name, "tokenizer.json")
        raise InputError(f"--large-model: {name} has no tokenizer files")
    return tokenizer


def _check_fits(name: str, outline: PreTrainedModel, hardware: Hardware) -> None:
    parameters = dict(outline.named_parameters())
    needed = weight_bytes(parameters, linear_matrices(outline), (), hardware.storage)
    needed += sum(buffer.nbytes for buffer in outline.buffers())
    if hardware.memory and needed > (memory := sum(hardware.memory.values())):
        where = "--device-map" if len(hardware.memory) > 1 else str(hardware.device)
        advice = "" if hardware.storage == "nf4" else "; try a smaller --model-dtype"
        raise InputError(
            f"--large-model: {name} needs {needed / 1e9:,.1f} GB, and {where} has "
            f"{memory / 1e9:,.1f} GB{advice}"
        )


@contextmanager
def _loading(name: str, main_file: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()  # the caller shows the wait
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the Hub, safetensors and JSON each raise types of their own
        if isinstance(error.__cause__ or error, GatedRepoError):
            raise InputError(
                f"--large-model: {name} is gated. Accept its terms on its page of the Hub, then "
                "log in with `hf auth login` or set HF_TOKEN"
            ) from None
        _check_hub(name, main_file, error)
        what = "the folder" if Path(name).is_dir() else "no folder has that name; from the Hub,"
        hint = "" if "/" in name else suggestion(name.lower(), MODELS)
        raise InputError(
            f"--large-model: {what} {name} does not load: {first_line(error)}{hint}"
        ) from None


def _check_hub(name: str, main_file: str, error: Exception | None = None) -> None:
    """Raise if the Hub is why a model did not load, since a later attempt may then succeed."""
    if os.path.isdir(name):
        return
    outage = _outage_behind(error)
    if outage is None:
        # Transformers reports some files that it could not fetch as missing, without the cause.
        try:
            get_hf_file_metadata(hf_hub_url(name, main_file))
        except Exception as answer:
            outage = _outage_behind(answer)
    if outage:
        raise RunError(
            f"--large-model: cannot download {name}, as the Hub does not answer "
            f"({first_line(outage)}). Try again later, or name a local folder"
        ) from None


def _outage_behind(error: BaseException | None) -> BaseException | None:
    """The failure of the network or of the server, if one caused this error."""
    while error:
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            return error if status >= 500 or status in _TRY_LATER else None
        # By name, since the Hub's releases differ in their HTTP library.
        if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
            return error
        error = error.__cause__
    return None
