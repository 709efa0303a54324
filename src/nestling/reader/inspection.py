"""What a model or a memory file holds, in a few plain values."""

from collections import Counter
from pathlib import Path
from typing import Any

from nestling.errors import InputError
from nestling.models import GraftForCausalLM, fingerprint, load
from nestling.reader.learning.taught import saved_labels
from nestling.reader.memory_file import graft_settings, open_memory

_PARTS = {"mixer": "layers", "start": "open_chunk", "chunk": "open_chunk", "levels": "levels", "taught": "taught"}


def inspect(source: str | Path) -> dict[str, Any]:
    """Describe a memory file, or a model's folder or hub name."""
    return _inspect_memory(Path(source)) if Path(source).is_file() else _inspect_model(source)


def _inspect_model(source: str | Path) -> dict[str, Any]:
    model = load(source)
    config, trainable = model.config, model.num_parameters(only_trainable=True)
    if isinstance(model, GraftForCausalLM):
        own = {"kind": "graft", "base": config.base, "revision": config.revision}
        own |= {"family": model.backbone.config.model_type} | model.config.settings()
    else:
        own = {"kind": "trained model"} | {name: getattr(config, name) for name in config.defining}
    sizes = {name: getattr(config, name) for name in ("vocab_size", "hidden_size", "num_hidden_layers")}
    counts = {"parameters": model.num_parameters(), "trainable_parameters": trainable}
    state = {"state_bytes": model.state_bytes(), "state_is_bounded": model.bounded}
    return (
        own | {"level_layers": config.adapted_layers()} | sizes | counts | state | {"fingerprint": fingerprint(model)}
    )


def _inspect_memory(path: Path) -> dict[str, Any]:
    sizes, counts = Counter[str](), {}
    with open_memory(path) as (file, metadata):
        for name in file.keys():  # noqa: SIM118 (not iterable)
            tensor = file.get_tensor(name)
            if part := _PARTS.get(name.partition(".")[0]):
                sizes[part] += tensor.nbytes
            if name in ("length", "levels.updates", "levels.skipped") and not tensor.is_floating_point():
                counts[name] = tensor.flatten().tolist()
    if len(counts.get("length", ())) != 1:
        raise InputError(f"the memory file {path} is damaged: the tensor 'length' is not one count")
    return {
        "kind": "memory file",
        "format_version": int(metadata["format_version"]),
        "model": metadata.get("model_name"),
        "fingerprint": metadata.get("model_fingerprint"),
        **graft_settings(path),
        "tokens": counts["length"][0],
        "level_updates": counts.get("levels.updates", []),
        "skipped_chunks": sum(counts.get("levels.skipped", [])),
        "labels": len(saved_labels(metadata)[0]),
        "state_bytes": sizes.total(),
        "bytes_by_part": dict(sizes),
    }
