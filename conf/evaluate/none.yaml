# Stop after generating.
parity: false
scorers: []
speed: false
