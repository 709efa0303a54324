"""What has been fetched from the Hugging Face hub is used without asking it again."""

import json
import re
from pathlib import Path


def is_cached(name: str | Path, revision: str | None, *files: str) -> bool:
    """Whether these files of a hub name are on disk. A `revision` that names a branch or a tag is always looked up."""
    return (not revision or bool(re.fullmatch("[0-9a-f]{40}", revision))) and all(
        _cached(name, revision, x) for x in files
    )


def cached_model(name: str | Path, revision: str | None) -> Path | None:
    """The folder that holds a hub name's config and all of its weights, if there is one."""
    index = _cached(name, revision, "model.safetensors.index.json")
    shards = (
        set(json.loads(Path(index).read_bytes()).get("weight_map", {}).values()) if index else ["model.safetensors"]
    )
    config = _cached(name, revision, "config.json")
    return Path(config).parent if config and is_cached(name, revision, *shards) else None


def _cached(name: str | Path, revision: str | None, file: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", Path(name).as_posix()):
        return None
    return (
        found
        if isinstance(found := try_to_load_from_cache(Path(name).as_posix(), file, revision=revision), str)
        else None
    )
