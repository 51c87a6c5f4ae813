apiVersion: batch/v1
kind: Job
metadata:
  name: zo-fed
spec:
  template:
    spec:
      containers:
        - name: zo-fed
          image: zo-fed
          env:
            - {name: ZO_FED_ROLE, value: simulate}
            - {name: ZO_FED_OUTPUT_DIR, value: /runs/simulation}
            - name: ZO_FED_THREADS
              valueFrom: {resourceFieldRef: {resource: limits.cpu}}
          resources:
            limits: {cpu: 2, memory: 8Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: models, mountPath: /cache}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: zo-fed-models}
        - name: runs
          persistentVolumeClaim: {claimName: zo-fed-runs}
