# Ranks on other machines, reached by ssh. They need this Python, and output_dir and cache_dir, at the same paths.
name: hosts
hosts: null
hostfile: null
ssh: ssh
forward: null
address: auto
threads: auto
stall_timeout_s: 600
