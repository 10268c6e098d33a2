"""Runs at the start of every Python process under `gradhound run` or in a trial, and waits for torch's import.

It may run in any interpreter that the program starts, so it keeps to old syntax and imports next to nothing.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


def _load_package() -> None:
    import importlib.util

    if "gradhound" not in sys.modules:  # by path, as the program's environment need not have it installed
        spec = importlib.util.spec_from_file_location("gradhound", os.path.join(_PACKAGE, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["gradhound"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["gradhound"])


def _attach(torch: object) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.stderr.write("gradhound: " + sys.executable + " is older than Python 3.11, and is not watched\n")
        return
    import gc

    collects = gc.isenabled()
    gc.disable()  # our imports would set off a collection of all of torch's objects
    try:
        _load_package()
        from gradhound._launch.arrival import torch_imported

        torch_imported(sys._getframe(2))
    finally:
        if collects:
            gc.enable()


def _start_trial() -> None:
    try:
        _load_package()
        from gradhound._trial.inside.start import start

        start()
    except Exception as error:  # Python would print it and go on, with the program's writes not redirected
        sys.stderr.write("gradhound: cannot run a trial in " + sys.executable + ": " + repr(error) + "\n")
        os._exit(1)


def _boot() -> None:
    after_import = __import__("gradhound_imports").AfterImport()
    del sys.modules["gradhound_imports"]
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    sys.path_importer_cache.pop(_HERE, None)
    if "GRADHOUND_TRIAL" in os.environ:
        _start_trial()
    elif "GRADHOUND_RUN" in os.environ:
        after_import.add("torch", _attach)
    # Let the sitecustomize that this one shadows run. Python expects an ImportError if there is none.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _boot()
