apiVersion: apps/v1
kind: Deployment
metadata:
  name: hetero-api
spec:
  # Two servers cannot share a state folder, not even during an update.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: hetero-api}
  template:
    metadata:
      labels: {app: hetero-api}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named hetero would set HETERO_PORT
      terminationGracePeriodSeconds: 90  # a request in hand may take its whole deadline
      containers:
        - name: api
          image: hetero:cpu
          # A caller must be on a Ray node. This one offers nothing, so no worker is placed on it.
          command: [sh, -c]
          args:
            - >-
              ray start --address=$RAY_ADDRESS --num-cpus=0 --num-gpus=0
              --object-store-memory=1500000000 &&
              exec hetero serve --host 0.0.0.0 --state-dir /var/lib/hetero --wait-for-nodes 600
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
          # The port opens once the stored pipelines are up, and they may wait for nodes.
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
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {cpu: "2", memory: 8Gi}
          volumeMounts:
            - {name: state, mountPath: /var/lib/hetero}
            - {name: object-store, mountPath: /dev/shm}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: hetero-state}
        - name: object-store
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: hetero-api
spec:
  selector: {app: hetero-api}
  ports:
    - {name: http, port: 8000, targetPort: http}
