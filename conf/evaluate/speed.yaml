# Speed and memory only. It needs no torch.
parity: false
scorers: []
speed: true
