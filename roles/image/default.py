"""Choosing the default image's base from bases.yml."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from provision.role import Gpu, GpufabError, read_yaml

TABLE = read_yaml(Path(__file__).with_name("bases.yml"))


def _fits(row: Mapping[str, Any], gpu: Gpu) -> bool:
    # A driver too old to report the capability is also too old for any GPU past the table's oldest rows.
    capable = gpu.capability is None or row["min_capability"] <= gpu.capability <= row["max_capability"]
    return bool(capable and int(gpu.driver.partition(".")[0]) >= row["min_driver"])


def title(arguments: Mapping[str, str]) -> str:
    return f"the default image ({arguments['TORCH']} on {arguments['BASE_IMAGE']})"


def arguments_in(record: str) -> dict[str, str] | None:
    """Return the build arguments that a published image's record names, if any."""
    rows = [TABLE["cpu"], *(row["args"] for row in TABLE["gpu"])]
    return next((dict(row) for row in rows if title(row) in record), None)


def arguments_for(gpus: Sequence[Gpu]) -> dict[str, str]:
    if not gpus:
        return dict(TABLE["cpu"])
    for row in TABLE["gpu"]:
        applies = "only_with" not in row or any(gpu.capability == row["only_with"] for gpu in gpus)
        if applies and all(_fits(row, gpu) for gpu in gpus):
            return dict(row["args"])
    kinds = sorted({f"{gpu.name} (capability {gpu.capability}, driver {gpu.driver})" for gpu in gpus})
    raise GpufabError(
        f"no default image runs on all of: {'; '.join(kinds)}",
        "Set train_image, or BASE_IMAGE and TORCH in image_build_args (docs/guides/environment.md).",
    )
