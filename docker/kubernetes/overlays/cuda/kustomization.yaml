apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: llm
resources: [../../base, ../../cuda]
configMapGenerator: [{name: gateway, files: [gateway.yaml]}] # a change rolls the gateways
