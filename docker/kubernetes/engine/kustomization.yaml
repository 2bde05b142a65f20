# What the vendors' engines have in common. ../cuda and ../rocm complete it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [vllm.yaml]
