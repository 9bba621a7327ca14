apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - coordinator.yaml
  - services.yaml
  - prefill.yaml
  - decode.yaml
  - policies.yaml
configMapGenerator: # its name gets a hash, so that a change restarts the coordinator
  - name: splitserve
    files:
      - config.yaml
