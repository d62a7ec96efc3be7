# Trains the digits example on the cluster of ray-cluster.yaml. Delete it and apply it again, and
# it resumes from its checkpoint, on any node. inference.yaml serves the result.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hetero-digits
spec:
  clusterSelector: {ray.io/cluster: hetero}
  entrypoint: >-
    hetero train /home/hetero/examples/digits.yaml --data /home/hetero/examples/digits.csv
    --epochs 40 --batch-size 128 --checkpoint s3://my-bucket/digits --wait-for-nodes 600
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: submitter
          image: hetero:cpu
          env:
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: hetero, key: auth_token}
          resources:
            limits: {cpu: 500m, memory: 1Gi}
