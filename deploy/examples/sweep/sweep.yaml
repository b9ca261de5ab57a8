# In this directory:
#   sweep=$(remuda submit sweep.yaml)
#   remuda run best.yaml --after-ok $sweep --input job:$sweep,to=trials
#   remuda fetch $sweep
name: sweep
workspace: {upload: .}
array: 0-5%4
gpus: 0.25
command: [python3, trial.py]
outputs: [result.json]
retries: 1
speculate: true
time: 10m
