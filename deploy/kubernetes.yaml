# Llama 3.1 8B on one v5e-8 host of GKE. Checked against the Kubernetes schemas; not run on a cluster.
#   kubectl create secret generic jetstream --from-literal=api-key=... --from-literal=hf-token=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jetstream
spec:
  replicas: 1
  selector:
    matchLabels: {app: jetstream}
  template:
    metadata:
      labels: {app: jetstream}
    spec:
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: 2x4
      terminationGracePeriodSeconds: 40  # Above --drain_timeout.
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: server
          image: jetstream_pt  # Built from the Dockerfile and pushed to your registry.
          args:
            - serve
            - --model_id=meta-llama/Llama-3.1-8B-Instruct
            - --max_cache_length=8192
            - --host=0.0.0.0
            - --prometheus_port=9090
            - --internal_jax_compilation_cache_dir=/cache/programs
          env:
            - {name: HF_HOME, value: /cache/models}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: jetstream, key: hf-token}}
            - name: JETSTREAM_API_KEY
              valueFrom: {secretKeyRef: {name: jetstream, key: api-key}}
          ports:
            - {name: grpc, containerPort: 9000}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          resources:
            limits: {google.com/tpu: 8}
          # The ports open once the model is downloaded and compiled: up to 30 minutes.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 180}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 9000}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}  # A persistent volume here saves the download and the compiling.
---
apiVersion: v1
kind: Service
metadata:
  name: jetstream
spec:
  selector: {app: jetstream}
  ports:
    - {name: grpc, port: 9000, appProtocol: grpc}
    - {name: http, port: 8000}
