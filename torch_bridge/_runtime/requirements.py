"""One clear error for a missing or unsupported torch or torch_xla."""

import importlib.metadata
import importlib.util

SUPPORTED_RELEASE = "2.9"
_ADVICE = (
    f"torch_bridge needs torch {SUPPORTED_RELEASE} and torch_xla {SUPPORTED_RELEASE}. In the "
    "xla-ops checkout, run `pip install '.[torch]'`, or `pip install '.[tpu]'` on a TPU machine."
)


def require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ImportError(f"{package} is not installed. {_ADVICE}", name=package)


def require_supported_releases() -> None:
    """Checked before torch_xla is imported: beside another torch it fails on a C++ symbol."""
    for package in ("torch", "torch_xla"):
        require(package)
        version = importlib.metadata.version(package)
        if not version.startswith(f"{SUPPORTED_RELEASE}."):
            raise ImportError(f"{package} {version} is not supported. {_ADVICE}", name=package)
