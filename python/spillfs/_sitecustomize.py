"""Every mount serves this as `.spillfs/sitecustomize.py`, which `spillfs run --deepspeed` puts on PYTHONPATH.

Any Python of a job may run it, so it uses nothing new, and imports spillfs only when DeepSpeed is imported.
"""

import importlib.machinery
import importlib.util
import os
import sys


class _BeforeDeepSpeed:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "deepspeed":
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        if importlib.util.find_spec(name) is None:
            return None
        try:
            from spillfs.deepspeed import install
        except ImportError as error:
            # Libraries take an ImportError to mean that DeepSpeed is missing.
            cause = "spillfs run --deepspeed needs the spillfs package in " + sys.executable
            raise RuntimeError(cause + "; install it with pip") from error
        install()
        return importlib.util.find_spec(name)


def _run_the_one_that_this_hides() -> None:
    others = [path for path in sys.path if os.path.basename(path) != ".spillfs"]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    # Imports must not depend on the mount from here on.
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    sys.meta_path.insert(0, _BeforeDeepSpeed())  # type: ignore[arg-type]
    _run_the_one_that_this_hides()
