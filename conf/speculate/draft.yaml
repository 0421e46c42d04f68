# N-grams, and else the smaller model that speculate.model names. See docs/reference/generation.md.
name: draft
