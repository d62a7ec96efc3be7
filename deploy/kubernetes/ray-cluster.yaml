apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: hetero
spec:
  rayVersion: "2.61.0"  # as in the image
  authOptions: {mode: token, secretName: hetero}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}  # keeps workers off the head
    template:
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
        containers:
          - name: ray
            image: hetero:cpu
            resources:
              limits: {cpu: "2", memory: 8Gi}
            envFrom:  # a job's command runs here, and reaches the store
              - secretRef: {name: hetero-store, optional: true}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      labels: {pool: cpu}  # for `labels` in a spec
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000}
          containers:
            - name: ray
              image: hetero:cpu
              resources:
                limits: {cpu: "4", memory: 16Gi}
    - groupName: gpu
      replicas: 0
      minReplicas: 0  # --wait-for-nodes brings one up
      maxReplicas: 4
      # To scale from zero for a spec's `accelerator`, the autoscaler must know the type in
      # advance: add it here, as in `ray.io/accelerator-type: H100`.
      labels: {pool: gpu}
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: hetero:cuda
              resources:
                limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
