# etcd, Dynamo's frontend and one worker. MODEL picks the model.
name: mstar-dynamo

x-mstar: &mstar
  image: mstar:0.1.0
  build: {context: ../.., dockerfile: deploy/Dockerfile}
  depends_on: [etcd]
  restart: unless-stopped
  # The worker gives open requests 30 s.
  stop_grace_period: 45s

x-discovery: &discovery
  ETCD_ENDPOINTS: http://etcd:2379
  DYN_DISCOVERY_BACKEND: etcd
  DYN_REQUEST_PLANE: tcp
  DYN_EVENT_PLANE: zmq

services:
  etcd:
    image: quay.io/coreos/etcd:v3.4.23
    command:
      - etcd
      - --data-dir=/data/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
    restart: unless-stopped

  frontend:
    <<: *mstar
    command: [python3, -m, dynamo.frontend, --router-mode, kv, --migration-limit, "2"]
    environment:
      <<: *discovery
      DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS: "200"
    # It checks no key, so it stays on this machine until a gateway stands in front.
    ports: ["127.0.0.1:8000:8000"]

  worker:
    <<: *mstar
    command: [python3, -m, mstar.integrations.dynamo, "${MODEL:-smolvlm}", --enable-metrics, --publish-events]
    environment:
      <<: *discovery
      DYN_SYSTEM_PORT: "9090"
      HF_TOKEN: ${HF_TOKEN:-}
    shm_size: 2gb
    volumes: ["cache:/home/ubuntu/.cache"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  cache:
