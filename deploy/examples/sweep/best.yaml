# Picks the best trial of sweep.yaml, whose first lines say how to run both.
name: best
workspace: {upload: .}
command: [python3, best.py]
time: 5m
