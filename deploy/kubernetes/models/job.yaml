apiVersion: batch/v1
kind: Job
metadata:
  name: every
spec:
  template:
    spec:
      volumes:
        - name: models
          emptyDir: null
          persistentVolumeClaim: {claimName: zo-fed-models}
