apiVersion: batch/v1
kind: Job
metadata:
  name: every
spec:
  backoffLimit: 20
  podFailurePolicy:
    rules:
      # An eviction is not the pod's fault. Bad options or input would only fail again.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: zo-fed
          imagePullPolicy: IfNotPresent
          envFrom:
            - configMapRef: {name: zo-fed-options}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
