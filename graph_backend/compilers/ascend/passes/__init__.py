"""FX passes for the NPU's compilers. `fusion.py` has their order."""
