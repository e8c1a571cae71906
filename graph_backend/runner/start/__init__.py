"""How the runner gets its weights, its tokenizer and its graphs."""
