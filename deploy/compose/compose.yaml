# The head of a cluster. docs/admin/install.md has the steps.
x-remuda: &remuda
  image: remuda
  build: {context: ../.., dockerfile: deploy/compose/Dockerfile}
  # Nodes see the head at its own address, and it sees them at theirs.
  network_mode: host
  uts: host
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - /etc/remuda:/etc/remuda
    - /var/lib/remuda:/var/lib/remuda
    - /run/remuda:/run/remuda
    - /etc/passwd:/etc/passwd:ro
    - /etc/group:/etc/group:ro

services:
  nats:
    <<: *remuda
    command: nats
  coordinator:
    <<: *remuda
    command: coordinator
