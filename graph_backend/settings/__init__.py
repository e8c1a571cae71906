"""Every setting, in one schema. Imports no torch.

Keywords, flags, a YAML file, `additional_config` and variables all feed `schema.Settings`.
"""

from graph_backend.settings.schema import Settings
from graph_backend.settings.sources import cache_root, from_variable, load, parse_options

__all__ = ["Settings", "cache_root", "from_variable", "load", "parse_options"]
