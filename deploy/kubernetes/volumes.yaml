# Each is mounted by one pod only. Workers need no volume.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hetero-state  # the API's specs, weights and journals
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hetero-checkpoints  # on the head, where a job's command runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
