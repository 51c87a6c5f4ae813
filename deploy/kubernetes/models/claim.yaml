apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: zo-fed-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
