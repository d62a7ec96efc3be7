# Serves the model that ray-job.yaml has trained, for inference only. After more training,
# `kubectl rollout restart deployment/hetero-inference` takes up the new weights.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hetero-inference
spec:
  # They keep no state and accept no change, so they are alike. An update needs room for a third.
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: hetero-inference}
  template:
    metadata:
      labels: {app: hetero-inference}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named hetero would set HETERO_PORT
      terminationGracePeriodSeconds: 90  # a request in hand may take its whole deadline
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: hetero-inference}
      containers:
        - name: api
          image: hetero:cpu
          # A caller must be on a Ray node. This one offers nothing, so no worker is placed on it.
          command: [sh, -c]
          args:
            - >-
              ray start --address=$RAY_ADDRESS --num-cpus=0 --num-gpus=0
              --object-store-memory=1500000000 &&
              exec hetero serve /home/hetero/examples/digits.yaml
              --weights s3://my-bucket/digits/weights.safetensors
              --read-only --host 0.0.0.0 --wait-for-nodes 600
          envFrom:
            - secretRef: {name: hetero-store, optional: true}
          env:
            - {name: RAY_ADDRESS, value: "hetero-head-svc:6379"}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: hetero, key: auth_token}
            - name: HETERO_TOKEN
              valueFrom:
                secretKeyRef: {name: hetero, key: api_token}
          ports:
            - {name: http, containerPort: 8000}
          # The port opens once the pipelines are up, and they may wait for nodes.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # One failed pipeline does not take the others out of the Service. A minute's patience,
          # since requests wait through a recovery and are then answered.
          readinessProbe:
            httpGet: {path: "/readyz?any=true", port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # it answers until the Service has stopped sending it requests
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {cpu: "2", memory: 8Gi}
          volumeMounts:
            - {name: object-store, mountPath: /dev/shm}
      volumes:
        - name: object-store
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: hetero-inference
spec:
  selector: {app: hetero-inference}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hetero-inference
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: hetero-inference}
