# One rank, which needs no MPI. The number of ranks is always tp × pp, and the tool starts them itself.
tp: 1
pp: 1
