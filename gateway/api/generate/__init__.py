"""`POST /generate`, as SGLang's clients call it, served by the engines' completions route."""
