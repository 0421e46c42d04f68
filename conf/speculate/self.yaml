# N-grams, and else a narrower engine of the same model. See docs/speculation.md.
name: self
