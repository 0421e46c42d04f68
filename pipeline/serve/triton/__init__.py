"""Serves an engine through Triton Inference Server.

Clients call a Python model, the text model, which passes each request to a relay. There are two modes:

- Relay mode: the relay runs in our driver, in front of our own ranks.
- Leader mode: Triton loads the engine with a native backend, with one server for each rank under mpirun. The relay
  then runs inside the text model.
"""
