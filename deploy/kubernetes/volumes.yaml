# Workers need no volume, and jobs save in an object store.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hetero-state  # the API's specs, weights and journals
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
