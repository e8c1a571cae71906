"""From a model to an entry: trace, specialize, partition, compile and verify."""
