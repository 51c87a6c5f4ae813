apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: zo-fed-models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
