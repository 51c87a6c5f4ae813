"""The instructions that this machine's processor has, and oneDNN may use."""

import os
import platform

import torch

# oneDNN's own variable, with which a newer processor can stand in for an older one.
_CAPPED = os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"
_ONEDNN = torch.backends.mkldnn.is_available()

# These calls are private, but every supported release has them. `get_capabilities` is too new.
AVX512 = _ONEDNN and not _CAPPED and torch.cpu._is_avx512_supported()
BFLOAT16 = AVX512 and torch.cpu._is_avx512_bf16_supported()
if _ONEDNN and platform.machine() == "aarch64":
    BFLOAT16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
FLOAT16 = AVX512 and torch.cpu._is_amx_fp16_supported()
# Products in int8 run at twice float32's rate with AVX2, and at four times with VNNI.
INT8 = _ONEDNN and torch.cpu._is_avx2_supported()
VNNI = AVX512 and torch.cpu._is_vnni_supported()
