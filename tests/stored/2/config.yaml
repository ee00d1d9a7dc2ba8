# For `tagserve run --config`.
models: models
host: 0.0.0.0
http-port: 9501
grpc_port: 0
api-key-file: /etc/tagserve/keys
access-log: logs/access.jsonl
allow-model-control: yes
replay-warmup: false
cors-origin:
  - https://app.example.com
  - https://admin.example.com
gpu-memory: 16GiB
timeout: 7.5
name: 007
