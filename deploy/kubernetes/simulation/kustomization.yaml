# kubectl apply -k deploy/kubernetes/simulation
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -simulation
resources: [job.yaml, models.yaml]
components: [../settings]
