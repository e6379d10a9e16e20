# The build writes _build.py.

VERSION: str
TORCH_VERSION: str
TORCH_COMMIT: str
