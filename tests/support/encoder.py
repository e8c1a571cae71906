"""A BERT for tests of how calls reach graphs, where a second layer would only double the time."""

from support.models import tiny_bert


def one_layer_bert():
    model = tiny_bert()
    del model.encoder.layer[1:]
    model.config.num_hidden_layers = 1
    return model
