apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: nodes.yaml
    target: {kind: Deployment, labelSelector: app.kubernetes.io/component=node}
  - path: coordinator.yaml
    target: {kind: Deployment, labelSelector: app.kubernetes.io/component=coordinator}
