# For `serve deploy`, on the cluster of cluster.yaml. `args` takes the flags of `tagserve run`.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1           # of Serve's proxy, on port 8000; Serve's default is every address
applications:
  - name: tagserve
    import_path: serve_app:build
    route_prefix: /
    args:
      models: ~/models      # on the head, or a URI such as s3://bucket/models
      host: 127.0.0.1       # 0.0.0.0 also needs `api_key_file`, or `anonymous: true`
      http_port: 8501
      routers: one          # a router on a worker would keep the autoscaler from removing it
      gpus: 4               # the cards that the cluster may grow to; at first it has none
      gpu_memory: 14.56GiB  # what CUDA gets of a T4
      memory_mb: 44000      # what those four nodes have for models
