# For KubeRay. Build the image with deploy/Dockerfile, push it, and put its name in both places.
# KubeRay's service for this, tagserve-serve-svc, answers on port 8000 through Serve's proxy.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tagserve
spec:
  serveConfigV2: |
    applications:
      - name: tagserve
        import_path: serve_app:build
        route_prefix: /
        args:
          models: /models
          host: 0.0.0.0
          routers: one
          gpus: 4
          gpu_memory: 15GiB
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: tagserve:latest
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: tagserve-grpc, containerPort: 8500}
                - {name: tagserve-http, containerPort: 8501}
              resources:
                limits: {cpu: "4", memory: 12Gi}
              volumeMounts:
                - {name: models, mountPath: /models, readOnly: true}
          volumes:
            # Only the head reads it: workers get their models through Ray.
            - name: models
              persistentVolumeClaim: {claimName: models}
    workerGroupSpecs:
      - groupName: t4
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: tagserve:latest
                resources:
                  limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
