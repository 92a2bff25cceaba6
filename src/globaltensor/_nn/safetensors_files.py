"""A checkpoint in the safetensors format: one file, or the shards that an index lists."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from globaltensor._values.box import Box, Shape, as_index


class Stored(NamedTuple):
    file: Path
    name: str
    shape: Shape

    def read(self, box: Box, into: torch.Tensor) -> torch.Tensor:
        """The file is mapped anew, as the pages that were read count as memory while it is open."""
        with _opened(self.file) as file:
            return into.copy_(file.get_slice(self.name)[as_index(box)]) if all(box) else into


def contents(path: Path) -> dict[str, Stored]:
    """Return the tensors by name. This reads only headers."""
    if path.is_dir():
        found = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            raise ValueError(
                f"{str(path)!r} must hold one *.safetensors.index.json, or else one *.safetensors, "
                f"but has {[x.name for x in found] or 'neither'}. Pass the file that you mean."
            )
        path = found[0]
    if path.suffix != ".json":
        return _contents_of_file(path)
    try:
        files = json.loads(path.read_bytes())["weight_map"]
        shards = {file: path.with_name(file) for file in files.values()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{str(path)!r} is no index, whose weight_map names a file beside it for each tensor."
        ) from error
    held = {file: _contents_of_file(shard) for file, shard in shards.items()}
    return {name: held[file][name] for name, file in files.items() if name in held[file]}


def _contents_of_file(path: Path) -> dict[str, Stored]:
    with _opened(path) as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    return {name: Stored(path, name, tuple(shape)) for name, shape in shapes.items()}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError as error:
        raise ImportError("load_safetensors needs the extra: pip install safetensors") from error
    path.open("rb").close()  # the library's own errors have no number, and not always the path
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{str(path)!r} is damaged, or is not safetensors: {error}") from error
