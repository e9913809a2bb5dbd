_target_: hydra_plugins.sweepgrad_launcher.slurm.SlurmLauncher
ranks_per_node: 8
cells_per_job: 24
gpu_type: null

# These keep the names of Hydra's own submitit launcher.
partition: null
account: null
qos: null
constraint: null
exclude: null
comment: null
timeout_min: 60
signal_delay_s: 120
max_num_timeout: 20
mem_gb: null
cpus_per_task: 1
setup: []
additional_parameters: {}
array_parallelism: 256
