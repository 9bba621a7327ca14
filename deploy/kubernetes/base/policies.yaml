# Evictions take one node at a time, so that its sequences have somewhere to go.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: splitserve-nodes
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: splitserve
      app.kubernetes.io/component: node
---
# Only nodes reach nodes. It names no ports, because UCX picks its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitserve-nodes
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: splitserve
      app.kubernetes.io/component: node
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: splitserve
              app.kubernetes.io/component: node
