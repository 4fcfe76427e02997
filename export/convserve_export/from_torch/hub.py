"""Which library a published model belongs to. Its `config.json` tells."""

import json
from pathlib import Path

from convserve.errors import ModelError


def is_timm(name: str) -> bool:
    """For a folder, or a hub name such as `owner/model`. The others are `transformers` models."""
    from huggingface_hub import hf_hub_download

    try:
        path = Path(name, "config.json") if Path(name).is_dir() else Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub client passes on those of its HTTP library
        cause = str(error).strip().splitlines()[0]
        raise ModelError(
            f"{name} is no file or folder here, and the Hugging Face hub did not give it: {cause}"
        ) from None
    try:
        return "architecture" in json.loads(path.read_bytes())
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is not a model's configuration: {error}") from None
