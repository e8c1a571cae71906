"""What `doctor` finds out. Only the modules that it runs as programs import torch."""
