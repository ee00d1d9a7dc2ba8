# One pod on one GPU node, with no KubeRay. Build the image with deploy/Dockerfile, push it, and put
# its name below. It needs a volume claim named `models`, and a key for callers:
#
#   kubectl create secret generic tagserve --from-literal=api-key=$(openssl rand -hex 24)
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tagserve
spec:
  replicas: 1
  # A rolling update would wait for ever for the card that the old pod holds.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: tagserve}
  template:
    metadata:
      labels: {app: tagserve}
    spec:
      automountServiceAccountToken: false
      # Longer than the 120 s that a request in flight may take.
      terminationGracePeriodSeconds: 150
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000  # so that the server may write its cache
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tagserve
          image: tagserve:latest
          args: [/models]  # and any flags of `tagserve run`
          env:
            - name: TAGSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: tagserve, key: api-key}
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: http, containerPort: 8501}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because the server replaces a dead router sooner than a new pod could start.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 12
          resources:
            requests: {cpu: "3"}
            limits: {memory: 12Gi, nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /home/tagserve/.cache/tagserve}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: cache
          persistentVolumeClaim: {claimName: tagserve-cache}
        # For Ray's object store; a container gets only 64 MB by default.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 3Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tagserve
spec:
  selector: {app: tagserve}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: http, port: 8501, targetPort: http}
---
# The prepared models. Without it, every new pod would prepare them all again before it answers.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tagserve-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}  # --cache-mb, and room to prepare the next model
