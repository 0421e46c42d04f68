"""Each optional check, from its settings to what the Plan holds."""
