"""A relay's view of the models: their names, tokenizers and BOS, and a prompt's keys."""
