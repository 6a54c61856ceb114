_target_: hydra_plugins.classlab_launcher.ClasslabLauncher
function: classlab.cli.launchers.launch_local
gpus: null  # such as [0,2]; null: all that are visible
jobs_per_gpu: 1
cpu_jobs: null  # how many run at once without a GPU; null: one a core, as memory allows
