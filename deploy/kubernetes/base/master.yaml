apiVersion: v1
kind: Service
metadata:
  name: zo-fed-master
spec:
  selector: {app.kubernetes.io/name: zo-fed-master}
  ports: [{name: grpc, port: 4242}]
  # So that a finished master, whose pod was just restarted, can still tell its participants.
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: zo-fed-master
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/name: zo-fed-master}
    spec:
      containers:
        - name: zo-fed
          image: zo-fed-master
          env:
            - {name: ZO_FED_ROLE, value: master}
            - {name: ZO_FED_RPC_MASTER_ADDR, value: 0.0.0.0}
            - {name: ZO_FED_CREDENTIALS, value: /keys}
            - {name: ZO_FED_OUTPUT_DIR, value: /runs/federation}
            # A Job waits up to six minutes before it replaces a pod.
            - {name: ZO_FED_JOIN_WAIT, value: "420"}
            - {name: ZO_FED_EVAL_WAIT, value: "420"}
          ports: [{name: grpc, containerPort: 4242}]
          # Kubernetes' own gRPC probe cannot show a certificate.
          startupProbe: {exec: {command: [zo-fed, status]}, timeoutSeconds: 15, failureThreshold: 30}
          readinessProbe: {exec: {command: [zo-fed, status]}, timeoutSeconds: 15, periodSeconds: 30}
          livenessProbe: {exec: {command: [zo-fed, status]}, timeoutSeconds: 15, periodSeconds: 60}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {cpu: 2, memory: 1Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: keys, readOnly: true, mountPath: /keys/ca.crt, subPath: master.ca.crt}
            - {name: keys, readOnly: true, mountPath: /keys/tls.crt, subPath: master.tls.crt}
            - {name: keys, readOnly: true, mountPath: /keys/tls.key, subPath: master.tls.key}
      volumes:
        - name: keys
          secret: {secretName: zo-fed-keys, defaultMode: 0440}
        - name: runs
          persistentVolumeClaim: {claimName: zo-fed-runs}
