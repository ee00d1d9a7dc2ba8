# For KubeRay 1.7. Build the image with deploy/Dockerfile, push it, and put its name below.
# It needs a volume claim named `models`, and a key for callers:
#
#   kubectl create secret generic tagserve --from-literal=api-key=$(openssl rand -hex 24)
#
# The service tagserve-serve-svc then answers HTTP on port 8501 and gRPC on 8500.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tagserve
spec:
  serveConfigV2: |
    # KubeRay sends callers to every pod that has a proxy, and only the head has a router.
    proxy_location: HeadOnly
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
      # KubeRay moves traffic to a new cluster once all its apps run. This one waits for the models.
      - name: tagserve-ready
        import_path: serve_app.launch.graph:build_gate
        route_prefix: null
        args:
          app: tagserve
  rayClusterConfig:
    rayVersion: "2.61.0"
    # Ray demands a token. KubeRay makes one, gives it to every pod, and uses it itself.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image tagserve:latest
              env: &env
                - name: TAGSERVE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: tagserve, key: api-key}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                # The service gets the ports named serve and serve-*. The first is Serve's proxy.
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 8500}
                - {name: serve-http, containerPort: 8501}
              resources:
                limits: {cpu: "4", memory: 12Gi}
              volumeMounts:
                - {name: models, mountPath: /models, readOnly: true}
          volumes:
            # Only the head reads it: workers get their models through Ray.
            - name: models
              persistentVolumeClaim: {claimName: models, readOnly: true}
    workerGroupSpecs:
      - groupName: t4
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *env  # the key is read where Serve builds the app, which may be any node
                resources:
                  limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
