"""Load a base model without running its code."""

import copy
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
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.initialization import no_init_weights
from transformers.utils.hub import cached_file

from zo_fed.config.section import suggestion
from zo_fed.engine.architectures import check_supported
from zo_fed.engine.hardware import CPU, Hardware
from zo_fed.engine.memory import capacity
from zo_fed.engine.storage import linear_matrices, weight_bytes
from zo_fed.errors import InputError, RunError, first_line
from zo_fed.models.lora import has_adapter
from zo_fed.models.options import MODELS, OPT

# Without this, Transformers asks a web service to convert a checkpoint, and hands it the token.
NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_MOST_BLOCKS = 512
# The HTTP statuses below 500 that mean "try later": a timeout, and too many requests.
_TRY_LATER = (408, 429)


def load_model(name: str, hardware: Hardware | None = None) -> PreTrainedModel:
    """On the CPU, in float32. For some `hardware`, its parameters are left as the checkpoint has
    them, mapped from its files, and `Weights` takes them from there."""
    os.environ[NO_CONVERSION] = "1"
    outline = load_outline(name, hardware)
    with _loading(name, "model.safetensors"):
        model = _from_pretrained(name, outline.config, "auto" if hardware else torch.float32)
        # An attached adapter has a precision of its own, too.
        if model.dtype != torch.float32 and (has_adapter(model) or len(_precisions(name)) > 1):
            model = _from_pretrained(name, outline.config, torch.float32)
    for key, buffer in outline.named_buffers():  # in float32, whatever the parameters are in
        owner, _, own = key.rpartition(".")
        setattr(model.get_submodule(owner), own, buffer.to(hardware.device if hardware else CPU))
    model.config.dtype = torch.float32
    return model.requires_grad_(False)


def load_outline(name: str, hardware: Hardware | None = None) -> PreTrainedModel:
    """The model without its weights. One that cannot fit is refused before they are downloaded."""
    with _loading(name, "model.safetensors"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        check_supported(config)
        if config.num_hidden_layers > _MOST_BLOCKS:
            raise InputError(f"--large-model: {name} has over {_MOST_BLOCKS} blocks")
        with torch.device("meta"):
            outline = _from_config(config)
        _check_fits(name, outline, hardware or Hardware(memory={CPU: capacity(CPU)}))
        with init_empty_weights(include_buffers=False), no_init_weights():
            outline = _from_config(config)
        outline.tie_weights()
    return outline


def _from_config(config: PreTrainedConfig) -> PreTrainedModel:
    model: PreTrainedModel
    model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    return model


def _from_pretrained(name: str, config: PreTrainedConfig, dtype: Any) -> PreTrainedModel:
    config = copy.deepcopy(config)
    config.dtype = None  # so that "auto" asks the files, which a config may contradict
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name,
        config=config,
        dtype=dtype,
        # Meta publishes OPT as .bin files alone, which go through torch's weights-only reader.
        use_safetensors=None if name in OPT.values() else True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(loaded[1]["missing_keys"]):
        raise InputError(f"--large-model: {name} has no weights for {missing[0]}")
    model: PreTrainedModel = loaded[0]
    return model


def _precisions(name: str) -> set[str]:
    """With several, Transformers rounds all tensors to the first's."""
    config = cached_file(name, "config.json", local_files_only=True)
    precisions = set()
    for file in Path(str(config)).parent.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            precisions |= {tensors.get_slice(key).get_dtype() for key in tensors.offset_keys()}
    return precisions & {"F16", "BF16", "F32", "F64"}


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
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
