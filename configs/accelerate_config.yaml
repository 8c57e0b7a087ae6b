# DeepSpeed ZeRO-2 with Adam on the CPU, with or without GPUs. The run config sets precision and batch sizes.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: configs/deepspeed_rl.json
  deepspeed_multinode_launcher: standard
  zero3_init_flag: false
machine_rank: 0
num_machines: 1
num_processes: 2
rdzv_backend: static
same_network: true
use_cpu: false
