# The metric is a number of nodes, so a target of 1 for each pod makes it the number of replicas.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: splitserve-prefill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: splitserve-prefill}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: splitserve_nodes_wanted
          selector:
            matchLabels: {role: prefill}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    scaleDown: # the adapter's query already holds a peak for 5 minutes
      stabilizationWindowSeconds: 60
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: splitserve-decode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: splitserve-decode}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: splitserve_nodes_wanted
          selector:
            matchLabels: {role: decode}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    scaleDown: # the adapter's query already holds a peak for 5 minutes
      stabilizationWindowSeconds: 60
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
