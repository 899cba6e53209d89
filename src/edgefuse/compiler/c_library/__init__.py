"""A module as a C library, which runs with no Python and no compiler.

`translation` turns all that a session does around the kernels into a `script`. A small runner
performs it: `runner.ll` on a processor, and `runner.c` through OpenCL.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from edgefuse.compiler.c_library import opencl, processor
from edgefuse.compiler.c_library.header import header
from edgefuse.compiler.c_library.names import check_name
from edgefuse.compiler.c_library.text import MARK
from edgefuse.compiler.c_library.translation import translate
from edgefuse.errors import InputError
from edgefuse.quotas import needing_memory

if TYPE_CHECKING:
    from edgefuse.compiler.module import Module


def export(module: Module, folder: str | os.PathLike[str], name: str) -> tuple[Path, Path]:
    """Writes the header and the library, and gives their paths."""
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"folder must be a path, not {type(folder).__name__}")
    check_name(name)
    _check_exportable(module)
    on_gpu = module.target.has_work_groups
    paths = Path(folder, f"{name}.h"), Path(folder, f"{name}.c" if on_gpu else f"lib{name}.a")
    _refuse_overwriting(*paths)
    with needing_memory("export the model"):
        script = translate(module)
        library = (opencl.source if on_gpu else processor.archive)(module, script, name)
        contents = [header(module, script, name).encode()], library
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            for path, pieces in zip(paths, contents, strict=True):
                with path.open("wb") as file:
                    file.writelines(pieces)
        except OSError as error:
            raise InputError(f"cannot write into {folder}: {error.strerror}") from error
    return paths


def _check_exportable(module: Module) -> None:
    target = module.target
    if target.dialect != "opencl" and "linux" not in target.triple:
        raise InputError(
            f"a C library is for Linux or for OpenCL, and this module is for {target.label}. "
            'Compile it for a target such as "x86-64-v3", "cortex-a76" or "mali-g610"'
        )


def _refuse_overwriting(header_path: Path, library: Path) -> None:
    """An archive counts as ours if its header is."""
    for path, witness in (
        (header_path, header_path),
        (library, library if library.suffix == ".c" else header_path),
    ):
        if os.path.lexists(path) and not _is_ours(witness):
            raise InputError(
                f"{path} was not written by edgefuse, and would be lost. Choose another folder or "
                "name"
            )


def _is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MARK)) == MARK.encode()
    except OSError:
        return False
