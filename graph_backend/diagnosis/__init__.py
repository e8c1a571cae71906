"""The checks of `doctor`. Only the modules that it runs as programs import torch."""
