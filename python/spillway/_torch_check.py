"""Refuses, as it is imported, a torch that would crash the extension module."""

import torch

from spillway._build import TORCH_COMMIT, TORCH_VERSION

if (str(torch.__version__), torch.version.git_version) != (TORCH_VERSION, TORCH_COMMIT):
    raise ImportError(
        f"spillway was built against torch {TORCH_VERSION} ({TORCH_COMMIT[:10]}), and this is "
        f"torch {torch.__version__} ({torch.version.git_version[:10]}). Build it again: "
        "pip install --force-reinstall --no-deps --no-cache-dir PATH_OR_GIT_URL"
    )
