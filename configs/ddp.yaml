# Plain data parallelism, with no DeepSpeed. MULTI_GPU only picks the launcher: CPU ranks work too.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
machine_rank: 0
num_machines: 1
num_processes: 2
rdzv_backend: static
same_network: true
use_cpu: false
