# For clients.
apiVersion: v1
kind: Service
metadata:
  name: splitserve
  labels:
    app.kubernetes.io/name: splitserve
spec:
  selector:
    app.kubernetes.io/name: splitserve
    app.kubernetes.io/component: coordinator
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For nodes and Prometheus. It has a cluster IP, so its name resolves even while there is no coordinator.
apiVersion: v1
kind: Service
metadata:
  name: splitserve-control
  labels:
    app.kubernetes.io/name: splitserve
spec:
  publishNotReadyAddresses: true # the coordinator is not ready until a node has joined through this
  selector:
    app.kubernetes.io/name: splitserve
    app.kubernetes.io/component: coordinator
  ports:
    - {name: control, port: 8100, targetPort: control}
    - {name: metrics, port: 8000, targetPort: http}
