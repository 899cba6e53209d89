"""Fills a package of this folder with one of edgefuse's drop-ins.

`edgefuse exec` puts this folder first on PYTHONPATH, so its packages hide the real ones, and its
metadata answers `importlib.metadata`. Nothing runs until one of them is imported. Any Python 3 may
import this file, including one that lacks edgefuse.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder


def become(name: str, drop_in: str, version: str = "") -> None:
    package, here = sys.modules[name], os.path.dirname(os.path.realpath(__file__))
    try:
        ours = import_module(drop_in)
    except ImportError as error:
        message = (
            f"`edgefuse exec` replaces {name}, but {sys.executable} cannot import edgefuse "
            f"({error}). Install edgefuse for that Python, or take {here} off its PYTHONPATH"
        )
        print(f"edgefuse: {message}", file=sys.stderr)  # Applications often swallow the error.
        raise ImportError(message, name=name) from error
    vars(package).update({each: getattr(ours, each) for each in ours.__all__})
    vars(package).update(__all__=ours.__all__, __version__=version or ours.__version__)
    # Tools that run no model, such as `onnxruntime.quantization`, come from the real package.
    real = PathFinder.find_spec(name, [x for x in sys.path if os.path.realpath(x) != here])
    package.__path__ = [*ours.__path__, *((real and real.submodule_search_locations) or ())]
