# In this directory: remuda run job.yaml
name: ps-workers
workspace: {upload: .}
time: 10m
roles:
  ps: {cpus: 1, memory: 1G, command: [python3, ps.py], auxiliary: true}
  worker: {replicas: 4, gpus: 1, command: [python3, worker.py]}
