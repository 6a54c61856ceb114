# These go to hydra-submitit-launcher. Add any other of its settings with +, such as +hydra.launcher.qos=high.
_target_: hydra_plugins.classlab_launcher.ClasslabLauncher
function: classlab.cli.slurm.launch_slurm
name: classlab
partition: null
account: null
gpus_per_node: null
cpus_per_task: 2
mem_gb: null
timeout_min: 60
signal_delay_s: 120  # how long before the time limit a job saves and is requeued
max_num_timeout: 100
array_parallelism: 256
setup: null  # shell lines to run first, such as [module load cuda]
