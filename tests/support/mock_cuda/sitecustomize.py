"""With this folder on PYTHONPATH, every process that imports torch finds the mock GPUs. See mock_gpus.py."""

import ctypes
import importlib.machinery
import os
import sys


class Finder:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def exec_module(module):
            library = ctypes.PyDLL(os.environ["MOCK_CUDA_LIBRARY"])  # before torch first looks for CUDA
            errors = os.dup(2)
            with open(os.devnull, "w") as nowhere:  # A CUDA build warns of each thing that the mock has taken over.
                os.dup2(nowhere.fileno(), 2)
            try:
                run(module)
            finally:
                os.dup2(errors, 2)
                os.close(errors)
            import mock_cuda_python

            mock_cuda_python.install(library)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Finder())
