# The gateway and its Valkey. An overlay adds engines, and the ConfigMap `gateway`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml, valkey.yaml]
