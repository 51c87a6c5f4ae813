apiVersion: batch/v1
kind: Job
metadata:
  name: zo-fed-clients
spec:
  completionMode: Indexed
  # Both are replaced by ZO_FED_NUM_CLIENTS.
  completions: 1
  parallelism: 1
  template:
    spec:
      containers:
        - name: zo-fed
          image: zo-fed
          env:
            - {name: ZO_FED_ROLE, value: client}
            - {name: ZO_FED_RPC_MASTER_ADDR, value: zo-fed-master}
            - {name: ZO_FED_CREDENTIALS, value: /keys}
            - name: ZO_FED_CLIENT_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: ZO_FED_THREADS
              valueFrom: {resourceFieldRef: {resource: limits.cpu}}
          resources:
            limits: {cpu: 2, memory: 8Gi, nvidia.com/gpu: 1}
          # Of the Secret, only this client's three files are mounted.
          volumeMounts:
            - {name: keys, readOnly: true, mountPath: /keys/ca.crt, subPathExpr: "client-$(ZO_FED_CLIENT_ID).ca.crt"}
            - {name: keys, readOnly: true, mountPath: /keys/tls.crt, subPathExpr: "client-$(ZO_FED_CLIENT_ID).tls.crt"}
            - {name: keys, readOnly: true, mountPath: /keys/tls.key, subPathExpr: "client-$(ZO_FED_CLIENT_ID).tls.key"}
            - {name: models, mountPath: /cache}
      volumes:
        - {name: models, emptyDir: {}}
        - name: keys
          secret: {secretName: zo-fed-keys, defaultMode: 0440}
