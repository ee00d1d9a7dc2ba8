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
  # After an upgrade. It is longer than the 120 s that a request in flight may take.
  rayClusterDeletionDelaySeconds: 150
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
          gpu_memory: 14.56GiB
          memory_mb: 44000  # what those four pods have for models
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
        metadata: &metadata
          labels: {app: tagserve-ray}
        spec:
          terminationGracePeriodSeconds: 150
          securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}  # for the cache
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
                - {name: cache, mountPath: /home/tagserve/.cache/tagserve}
          volumes:
            # Only the head reads it: workers get their models through Ray.
            - name: models
              persistentVolumeClaim: {claimName: models, readOnly: true}
            - name: cache
              persistentVolumeClaim: {claimName: tagserve-ray-cache}
    workerGroupSpecs:
      # For pipelines and for models that use no card. Ray prefers it to a GPU pod for those.
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            terminationGracePeriodSeconds: 150
            containers:
              - name: worker
                image: *image
                env: *env  # the key is read where Serve builds the app, which may be any node
                resources:
                  # A worker keeps its copies of the head's prepared models on its own disk.
                  requests: &disk {ephemeral-storage: 12Gi}
                  limits: {cpu: "3", memory: 12Gi}
      - groupName: t4
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            terminationGracePeriodSeconds: 150
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  requests: *disk
                  limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
---
# The prepared models. Two heads mount it during an upgrade.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tagserve-ray-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
# Ray's own ports run code for whoever has its token, which they send unencrypted.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tagserve-ray
spec:
  podSelector: &pods
    matchLabels: {app: tagserve-ray}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: *pods}]
    - ports: [{port: 8000}, {port: 8500}, {port: 8501}]
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
