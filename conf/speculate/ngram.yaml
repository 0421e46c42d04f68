# Guesses that the answer repeats the prompt, or itself. It needs no second engine. See docs/speculation.md.
name: ngram
