# Three nodes on one machine. See docs/containers.md.
name: sheepgroup

# No node may depend on another: after a stop, each waits for the others before it serves.
x-node: &node
  build: {context: .., dockerfile: deploy/Containerfile}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    SHEEPGROUP_DIR: /data/node
    SHEEPGROUP_LISTEN: 0.0.0.0:7000
    SHEEPGROUP_METRICS: 0.0.0.0:7200
    SHEEPGROUP_DRIVER: knet:n0:7000,n1:7000,n2:7000
  healthcheck:
    test: [CMD, sheepgroup, cluster, wait, --timeout, "5"]
    interval: 15s
    timeout: 10s

services:
  n0:
    <<: *node
    command: [serve, --name, n0, --advertise, n0]
    volumes: [n0:/data, key:/etc/sheepgroup]
  n1:
    <<: *node
    command: [serve, --name, n1, --advertise, n1]
    volumes: [n1:/data, key:/etc/sheepgroup]
  n2:
    <<: *node
    command: [serve, --name, n2, --advertise, n2]
    volumes: [n2:/data, key:/etc/sheepgroup]

volumes:
  # The first node to start makes the key here. A Compose secret would keep its owner on the host, so the
  # nodes could read it only if everybody could, and such a key is refused.
  key:
  n0:
  n1:
  n2:
