"""Give a caller back the process-wide settings that choosing hardware and loading change."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from transformers import logging as transformers_logging

from zo_fed.models.loading import NO_CONVERSION


@contextmanager
def restoring_global_settings() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(transformers_logging.set_verbosity, transformers_logging.get_verbosity())
        if transformers_logging.is_progress_bar_enabled():
            stack.callback(transformers_logging.enable_progress_bar)
        if NO_CONVERSION not in os.environ:
            stack.callback(os.environ.pop, NO_CONVERSION, None)
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())

        # PyTorch has an older and a newer interface to TF32. The older writes to both, and cannot
        # be read if a caller has set only the newer.
        backends: Any = torch.backends
        cudnn = backends.cudnn
        if hasattr(cudnn, "conv"):  # from PyTorch 2.9
            for kernels in (cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul):
                stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        yield
