# Inside an allocation, srun starts the ranks. Outside one, the run is submitted as a job and followed.
name: slurm
account: null
partition: null
time: null
gpu_type: null
sbatch: null
nodes: auto
detach: false
pmi: auto
threads: auto
stall_timeout_s: 600
