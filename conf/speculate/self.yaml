# N-grams, and else a narrower engine of the same model. See docs/reference/generation.md.
name: self
