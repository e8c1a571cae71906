"""Moving entries between machines: bundles, remotes and signatures."""
