# N-grams, and else the smaller model that speculate.model names. See docs/speculation.md.
name: draft
