# Llama 3.3 70B on a v5e-16 slice of GKE, launched by Ray. Its pod templates are checked against the Kubernetes
# schemas; it has not been run on a cluster. Needs the KubeRay operator, GKE's Ray TPU webhook, and the secret of
# kubernetes.yaml. The server runs on the head pod, which has no TPU.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: jetstream
spec:
  entrypoint: >-
    jpt serve --use_ray --ray_address=auto --tpu_chips=16 --host=0.0.0.0
    --model_id=meta-llama/Llama-3.3-70B-Instruct --max_cache_length=8192
  backoffLimit: 10
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        metadata:
          labels: {app: jetstream-ray, role: server}
        spec:
          containers:
            - name: head
              image: &image jetstream_pt  # Built from the Dockerfile with EXTRAS=tpu,ray.
              env:
                - &token
                  name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: jetstream, key: hf-token}}
                - name: JETSTREAM_API_KEY
                  valueFrom: {secretKeyRef: {name: jetstream, key: api-key}}
              resources:
                limits: {cpu: 8, memory: 16Gi}
    workerGroupSpecs:
      - groupName: slice
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        numOfHosts: 4
        rayStartParams: {}
        template:
          metadata:
            labels: {app: jetstream-ray}
          spec:
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
              cloud.google.com/gke-tpu-topology: 4x4
            containers:
              - name: worker
                image: *image
                env: [*token]
                resources:
                  limits: {google.com/tpu: 4, cpu: 96, memory: 160Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: jetstream-ray
spec:
  selector: {app: jetstream-ray, role: server}
  ports:
    - {name: grpc, port: 9000, appProtocol: grpc}
    - {name: http, port: 8000}
---
# The links between hosts and Ray's own ports ask for no key, so only the two client ports are open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: jetstream-ray
spec:
  podSelector:
    matchLabels: {app: jetstream-ray}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: jetstream-ray}
        - podSelector:
            matchLabels: {app.kubernetes.io/created-by: kuberay-operator}  # The pod that submits the job.
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
    - ports: [{port: 8000}, {port: 9000}]
