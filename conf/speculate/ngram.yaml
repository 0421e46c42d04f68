# Guesses that the answer repeats the prompt, or itself. It needs no second engine. See docs/reference/generation.md.
name: ngram
