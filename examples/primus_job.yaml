# torchext run primus examples/primus_job.yaml --arch mi300x --dry-run
name: llama-8b
framework: torchtitan
model: llama3.1_8B
data: /data/c4
steps: 1000
micro_batch_size: 4
seq_len: 8192
lr: 3e-4
checkpoint_interval: 500
workspace: /shared/runs

launcher: slurm
nodes: 4
slurm: --partition mi300x --gpus-per-node 8 --time 8:00:00
image: rocm/primus:v26.5

overrides:
  activation_checkpoint:
    mode: selective
