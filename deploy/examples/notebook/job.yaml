# In this directory: remuda run job.yaml
# Then open the link that Jupyter prints. `remuda attach ID` brings the port back after a break,
# and `remuda fetch ID` the notebooks once the job has ended.
name: notebook
image: quay.io/jupyter/base-notebook:python-3.12
workspace: {upload: .}
gpu_memory: 10G
command: [jupyter, lab, --no-browser, --ip=127.0.0.1, --port=8888, --notebook-dir=/workspace]
ports: [8888]
outputs: ["**/*.ipynb"]
time: 8h
