# In this directory: remuda run job.yaml
# If it is preempted or a node fails, it goes on from its checkpoint.
name: torchrun
image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
workspace: {upload: .}
nodes: 2
gpus: 1
command: [torchrun, train.py]
checkpoint: checkpoint
outputs: [model.pt, result.json]
retries: 2
time: 1h
