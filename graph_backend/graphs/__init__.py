"""From a module to cached graphs: fingerprint, trace, cut, build, check, serve."""
