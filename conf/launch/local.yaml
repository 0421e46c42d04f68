# Every rank on this machine, under the launcher of the MPI library that is installed.
name: local
devices: []
threads: auto
stall_timeout_s: 600
