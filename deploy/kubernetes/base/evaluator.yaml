apiVersion: batch/v1
kind: Job
metadata:
  name: zo-fed-evaluator
spec:
  template:
    spec:
      containers:
        - name: zo-fed
          image: zo-fed
          env:
            - {name: ZO_FED_ROLE, value: eval}
            - {name: ZO_FED_RPC_MASTER_ADDR, value: zo-fed-master}
            - {name: ZO_FED_CREDENTIALS, value: /keys}
            - name: ZO_FED_THREADS
              valueFrom: {resourceFieldRef: {resource: limits.cpu}}
          resources:
            limits: {cpu: 2, memory: 8Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: keys, readOnly: true, mountPath: /keys/ca.crt, subPath: evaluator.ca.crt}
            - {name: keys, readOnly: true, mountPath: /keys/tls.crt, subPath: evaluator.tls.crt}
            - {name: keys, readOnly: true, mountPath: /keys/tls.key, subPath: evaluator.tls.key}
            - {name: models, mountPath: /cache}
      volumes:
        - {name: models, emptyDir: {}}
        - name: keys
          secret: {secretName: zo-fed-keys, defaultMode: 0440}
