"""A checkpoint on disk: a ``torch.save`` archive of plain tensors and containers."""

import contextlib
import errno
import os
import pickle
import shutil
import uuid
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from globaltensor._nn.trees import check_depth
from globaltensor._torch_private import without_torch_function
from globaltensor._world.copy import copy

# What torch.load(weights_only=True) admits by itself. A subclass would name its own module.
_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_MAPPINGS = (dict, OrderedDict, Counter)
_COLLECTIONS = (list, tuple, set)
# Pickling takes several of the 1000 frames that Python allows for each level.
_DEEPEST = 200
_CHUNK_BYTES = 1 << 20


def write(obj: Any, path: str | os.PathLike[str]) -> None:
    """Replace the file in one step, so that whatever happens, it is the old one or the new one."""
    with without_torch_function():
        content = _plain(obj, "obj", 0, {})
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex}.partial")
    try:
        if target.exists() and not target.is_file():
            raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file")
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        # A few values, such as b"", are pickled in a way that torch then refuses to read.
        torch.load(draft, map_location="meta", weights_only=True)
        draft.replace(target)
    except pickle.UnpicklingError as error:
        raise TypeError("obj holds a value that torch.load(weights_only=True) refuses.") from error
    except (OSError, RuntimeError) as error:
        # After a failed write, torch raises an error of its own as it closes the archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def read(path: str | os.PathLike[str]) -> Any:
    """Return the file's content, on the CPU, without running any code that it names."""
    with Path(path).open("rb") as file:
        try:
            _verify_checksums(file)
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"{os.fspath(path)!r} is damaged, or is not a checkpoint of only tensors, numbers, "
                "text and containers of them. Other objects are refused, as loading them could "
                "run code."
            ) from error


def _verify_checksums(file: IO[bytes]) -> None:
    """Torch writes a checksum for each record, but would read changed data without a word."""
    if file.read(2) == b"PK":  # else it is torch's older format, which has none
        with zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                if record.is_dir() or record.external_attr & 0x10:  # torch would skip its data
                    raise zipfile.BadZipFile(f"{record.filename} is marked as a folder")
                if record.CRC:  # torch can be told to leave them out
                    with archive.open(record) as data:
                        while data.read(_CHUNK_BYTES):
                            pass
    file.seek(0)


def _plain(node: Any, where: str, depth: int, done: dict[int, Any]) -> Any:
    """Return ``node`` in the types that a file can hold. What appears twice is converted once."""
    if id(node) not in done:
        done[id(node)] = node, _converted(node, where, depth, done)
    return done[id(node)][1]


def _converted(node: Any, where: str, depth: int, done: dict[int, Any]) -> Any:
    if isinstance(node, torch.Tensor):
        if getattr(node, "is_global", False):
            raise TypeError(
                f"{where} is a global tensor. To save its whole value, pass global_dst_rank=0 on "
                "every rank. To save this rank's piece, use to_local()."
            )
        return copy(node.detach(), "cpu")
    if isinstance(node, np.number | np.bool_):
        node = node.item()
    if type(node) in _VALUES:
        return node
    check_depth(depth, _DEEPEST, where)
    if isinstance(node, dict):
        result = (type(node) if type(node) in _MAPPINGS else dict)()
        for key, item in node.items():
            name = _plain(key, f"a key of {where}", depth + 1, done)
            result[name] = _plain(item, f"{where}[{key!r}]", depth + 1, done)
        if isinstance(result, OrderedDict):  # a state dict keeps its layers' versions here
            vars(result).update(_plain(vars(node), f"vars({where})", depth, done))
        return result
    for kind in _COLLECTIONS:
        if isinstance(node, kind):
            return kind(
                _plain(item, f"{where}[{at}]", depth + 1, done) for at, item in enumerate(node)
            )
    way_out = "Save its state_dict()" if hasattr(node, "state_dict") else "Convert it to those"
    raise TypeError(
        "A checkpoint holds only tensors, numbers, text and containers of them, but "
        f"{where} is of type {type(node).__name__}. {way_out} instead."
    )
