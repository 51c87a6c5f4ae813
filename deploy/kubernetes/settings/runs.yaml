apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: zo-fed-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
